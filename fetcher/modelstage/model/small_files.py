"""The last decision, from the small files' content: whether vLLM could use them.

Some faults in a tokenizer's files load without an error, and then give the model other prompts. Staging only
warns of those, because an engine's flags can supply the files. The server refuses what they do not supply.
"""

import contextlib
import functools
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import contents, vllm_files
from modelstage.model.adapter_fit import ADAPTER_WEIGHTS, check_not_empty
from modelstage.model.headers import header_length, parse_header
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX
from modelstage.model.limits import MAX_CHECKED_BYTES
from modelstage.model.plan import LEFTOVER, Plan
from modelstage.model.shard_names import check_all_there
from modelstage.system.sizes import KIB, MIB

Read = Callable[[str, int], bytes]
"""Gives the first so many bytes of a planned file."""

_LARGEST_TEXT = 16 * MIB  # Of a larger one, only the start is checked.
# vLLM has its own code for most models, and then never opens theirs.
_NOT_A_MODEL = "(?!AutoModel)"
_BPE = ("GPT2", "GPTNeoX", "Qwen2", "Roberta", "Bart", "CLIP", "Whisper")
_OTHER_TOKENIZER = "or serve the model with --tokenizer or --skip-tokenizer-init."


def bytes_to_check(plan: Plan, path: str) -> int:
    """How much of a file `check_small_files` reads, a safetensors header aside."""
    size = plan.files[path].size
    whole = _is_checked_json(path, size) or (size <= _LARGEST_TEXT and vllm_files.is_text(path))
    return size if whole else min(size, KIB)


def check_small_files(plan: Plan, read: Read) -> list[str]:
    """Raises for what vLLM could not load. Returns warnings for what it might do without."""

    def content(path: str) -> bytes:
        return read(path, bytes_to_check(plan, path))

    @functools.cache
    def load(path: str) -> Any:
        if path not in plan.files or not _is_checked_json(path, plan.files[path].size):
            return None
        try:
            if path == "modules.json":
                return contents.read_modules(content(path), path)
            return contents.read_members(content(path), path, vllm_files.CONFIG_MEMBERS)
        except ModelstageError as error:
            if error.reason is not Reason.JSON_INVALID:
                raise
            return None  # Whether that matters is decided below.

    configs = {path: load(path) for path in vllm_files.CONFIGS_WITH_CODE}
    entry_points = vllm_files.code_named(configs.values())
    needed = vllm_files.files_read(plan, load)
    if plan.kind != "adapter":
        code = vllm_files.code_run(configs.values(), "AutoTokenizer", plan.files, content)
        classes = "AutoTokenizer" if plan.kind == "tokenizer" else _NOT_A_MODEL
        needed |= vllm_files.code_run(configs.values(), classes, plan.files, content)
        if "tokenizer.json" not in plan.files:
            quoted = vllm_files.files_quoted(code, plan.files, content)
            needed |= {path for path in quoted if not path.endswith(".json")}
    warnings = []
    for path, stored in plan.files.items():
        contents.check_not_placeholder(start := read(path, min(stored.size, KIB)), path)
        if path.endswith(".safetensors"):
            tensors = parse_header(read(path, header_length(start, stored.size, path)), stored.size, path)
            if plan.kind == "adapter" and path == ADAPTER_WEIGHTS:
                check_not_empty(tensors, path)
            continue
        try:
            _check_text(content(path), path, stored.size, entry_point=path in entry_points)
        except ModelstageError as error:
            if path in needed:
                raise
            warnings.append(f"{error.problem} vLLM is not known to read it for this model.")
    if plan.kind == "model":
        index = next((content(path) for path in (HF_INDEX, MISTRAL_INDEX) if path in plan.files), None)
        headers = {path: shard.header for path, shard in plan.main_shards.items()}
        others = [*plan.files, *plan.shards, *(path for path, why in plan.skipped.items() if why == LEFTOVER)]
        check_all_there(headers, others, index, load("config.json") or {})
        _refuse_mlx(load("config.json") or {})
    if "modules.json" in needed:
        check_modules(load("modules.json"), plan.files)
    for path, config in configs.items():
        for module in sorted(vllm_files.code_named([config]) - plan.files.keys()):
            warnings.append(f"auto_map in {path} names {module}, which is missing.")
    if plan.kind != "adapter" and not vllm_files.has_mistral_tokenizer(plan.objects):
        faults = prompt_faults({path: stored.size for path, stored in plan.files.items()}, content)
        warnings += [f"It cannot be served as it is. {fault.message}" for fault in faults]
    return warnings


def check_modules(modules: Any, paths: Collection[str]) -> None:
    """vLLM would silently skip a step of a sentence-transformers pipeline that lacks its files."""
    if missing := vllm_files.missing_modules(modules, paths):
        problem = f"modules.json needs {abbreviate(missing)}, which is missing."
        remedy = "Upload the model with its sub-folders."
        raise ModelstageError(Reason.FILE_MISSING, problem, remedy, path=missing[0])


def _refuse_mlx(config: Mapping[str, Any]) -> None:
    """Its files have the usual names, and vLLM's own quantized formats all name their method."""
    theirs, ours = config.get("quantization"), config.get("quantization_config")
    if isinstance(theirs, dict) and {"group_size", "bits"} <= theirs.keys() and ours in (None, theirs):
        raise ModelstageError(
            Reason.SAFETENSORS_REQUIRED,
            "config.json shows that the weights are quantized for MLX, which vLLM cannot run.",
            "Upload the Hugging Face model that they were made from.",
        )


def _check_text(data: bytes, path: str, size: int, *, entry_point: bool) -> None:
    if _is_checked_json(path, size):
        contents.check_json(data, path)
    elif vllm_files.may_be_read(path):
        if fault := contents.text_fault(data, whole=False):
            raise contents.invalid_json(path, fault)
    elif fault := vllm_files.fault_in(data, path, whole=len(data) == size, entry_point=entry_point):
        raise ModelstageError(
            Reason.TEXT_UNREADABLE,
            f"{path} cannot be read as vLLM would read it: {fault}.",
            "Upload it as it was published: uncompressed, and any text in UTF-8 without a byte order mark.",
            path=path,
        )


def _is_checked_json(path: str, size: int) -> bool:
    return size <= MAX_CHECKED_BYTES and vllm_files.may_be_read(path)


def prompt_faults(
    sizes: Mapping[str, int], read: Callable[[str], bytes], *, templates: bool = True
) -> Iterator[ModelstageError]:
    """Of a Hugging Face tokenizer. Without `templates`, the chat template comes from elsewhere."""
    config = {}
    if (path := "tokenizer_config.json") in sizes:
        config = contents.read_members(read(path), path, ("auto_map", "tokenizer_class", "chat_template"))
    code = vllm_files.code_run([config], "AutoTokenizer", sizes, read)
    filled = {path for path, size in sizes.items() if size}
    name = str(config.get("tokenizer_class"))
    if not vllm_files.has_vocabulary(filled, name, code, read):
        problem = "There is no tokenizer with a vocabulary here."
        yield ModelstageError(Reason.FILE_MISSING, problem, f"Upload its files, {_OTHER_TOKENIZER}")
    elif "tokenizer.json" not in sizes and not code:
        if "vocab.json" in sizes and "merges.txt" not in filled and name.startswith(_BPE):
            problem = "merges.txt is missing or empty, so every prompt would be cut into single characters."
            yield ModelstageError(Reason.FILE_MISSING, problem, f"Upload it, {_OTHER_TOKENIZER}")
        if "vocab.txt" in sizes and read("vocab.txt").startswith(BOM_UTF8):
            problem = "vocab.txt begins with a byte order mark, which would become part of the first token."
            yield ModelstageError(Reason.TEXT_UNREADABLE, problem, f"Save it without, {_OTHER_TOKENIZER}")
    if templates:
        found = _templates(sizes, read, config.get("chat_template"))
        yield from filter(None, (template_fault(text, where) for text, where in found))


def template_fault(text: bytes, where: str) -> ModelstageError | None:
    if text.startswith(BOM_UTF8):
        problem, remedy = "begins with a byte order mark, which would begin every prompt", "Save it without"
    elif not text.strip():
        problem, remedy = "is empty, and so every chat's prompt would be", "Restore or delete it"
    else:
        return None
    return ModelstageError(
        Reason.TEXT_UNREADABLE, f"{where} {problem}.", f"{remedy}, or pass a sound one with --chat-template."
    )


def _templates(
    paths: Collection[str], read: Callable[[str], bytes], in_config: object
) -> Iterator[tuple[bytes, str]]:
    """Each with its place. As in transformers, any template file replaces those in the config."""
    files = list(filter(vllm_files.is_template, paths))
    yield from ((read(path), path) for path in files)
    in_json = {"tokenizer_config.json": None if files else in_config}
    if (path := "chat_template.json") in paths and any(p.endswith("processor_config.json") for p in paths):
        with contextlib.suppress(ModelstageError):  # Staging has refused that, if vLLM would open it.
            in_json[path] = contents.read_members(read(path), path, ["chat_template"]).get("chat_template")
    for path, value in in_json.items():
        named = value if isinstance(value, list) else [{"template": value}]
        for text in (each.get("template") for each in named if isinstance(each, dict)):
            if isinstance(text, str):
                yield text.encode(errors="replace"), f"A chat template in {path}"
