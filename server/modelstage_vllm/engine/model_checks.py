"""Whether what is staged suits the use that it is put to. Checked before vLLM boots, and again in it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.model.layout import has_tokenizer, rank_of
from modelstage.model.names import is_a_version
from modelstage.model.small_files import prompt_faults, template_fault
from modelstage.model.vllm_files import has_mistral_tokenizer, sizes_in
from modelstage.staged import StagedModel, is_staged, read_manifest
from modelstage.status.logs import log

_NAMES = {
    "model": "a whole model",
    "presharded": "a whole model",
    "adapter": "an adapter",
    "tokenizer": "a tokenizer",
}
_REMEDIES = {
    "adapter": "Serve its base model, and pass this with --enable-lora --lora-modules NAME=URI.",
    "tokenizer": "Pass it with --tokenizer.",
}


def check_kind(staged: StagedModel, wanted: str) -> None:
    kind = staged.manifest.kind
    fits = has_tokenizer(staged.manifest.files) if wanted == "tokenizer" else _NAMES[kind] == _NAMES[wanted]
    if not fits:
        raise ModelstageError(
            Reason.WRONG_KIND,
            f"{staged.manifest.source} is {_NAMES[kind]}, where {_NAMES[wanted]} is needed.",
            _REMEDIES.get(kind, "Check the URI."),
        )


def unverifiable(what: str) -> ModelstageError:
    return ModelstageError(
        Reason.EVIDENCE_MISSING,
        f"{what} would not come through modelstage, so it cannot be verified as demanded.",
        "Publish it with `modelstage push`, and name it by its URI.",
    )


def check_prompts(main: StagedModel, setting: Callable[[str], Any]) -> None:
    """Refuse what would give wrong prompts. `setting` gives an engine argument, with companions staged."""
    if setting("skip_tokenizer_init") or setting("tokens_only"):
        return
    template, mode = setting("chat_template"), setting("tokenizer_mode") or "auto"
    is_file = isinstance(template, str | Path) and os.path.isfile(template)
    if is_file and (fault := template_fault(Path(str(template)).read_bytes(), str(template))):
        raise fault
    sizes = sizes_in(folder := Path(setting("tokenizer") or main.path))
    if not folder.is_dir() or mode == "mistral" or (mode == "auto" and has_mistral_tokenizer(sizes)):
        return
    # vLLM's other modes render chats with code of their own.
    templates = not template and mode in ("auto", "hf", "slow")
    for fault in prompt_faults(sizes, lambda path: (folder / path).read_bytes(), templates=templates):
        source = read_manifest(folder).source if is_staged(folder) else folder
        raise fault.replace(f"In {source}: {fault.problem}")


def check_ranks(staged: StagedModel, *, stages: int, ranks: int) -> None:
    if staged.manifest.kind != "presharded":
        return
    places = [rank_of(path) or (0, 0) for path in staged.main_shards]
    saved_stages, saved_ranks = (max(numbers) + 1 for numbers in zip(*places, strict=True))
    if (saved_stages, saved_ranks) != (stages, ranks):
        raise ModelstageError(
            Reason.RANK_MISMATCH,
            f"{staged.manifest.source} is pre-sharded for {saved_ranks} tensor-parallel ranks and "
            f"{saved_stages} pipeline stages, but the engine has {ranks} and {stages}.",
            f"Pass --tensor-parallel-size {saved_ranks} --pipeline-parallel-size {saved_stages}.",
        )


def default_name(staged: StagedModel) -> str:
    """The folder's name, with a warning if the next revision's folder will most likely have another."""
    name, source = staged.manifest.name, staged.manifest.source
    if is_a_version(name):
        log.warning(
            "name_is_a_version",
            source=source,
            message=f"Clients must call this model {name!r}, and will break when the next version has "
            "another folder. Give it a lasting name with --served-model-name (the chart's model.servedName).",
        )
    return name
