"""Faults in a tokenizer's files that load without an error, and then give the model other prompts.

Staging only warns of them, because an engine's flags can supply the files. The server refuses the rest.
"""

import contextlib
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator, Mapping

from modelstage.errors import ModelstageError, Reason
from modelstage.model import json_files, text_files, vllm_files

_BPE = ("GPT2", "GPTNeoX", "Qwen2", "Roberta", "Bart", "CLIP", "Whisper")
_OTHER_TOKENIZER = "or serve the model with --tokenizer or --skip-tokenizer-init."


def prompt_faults(
    sizes: Mapping[str, int], read: Callable[[str], bytes], *, templates: bool = True
) -> Iterator[ModelstageError]:
    """Of a Hugging Face tokenizer. Without `templates`, the chat template comes from elsewhere."""
    config = {}
    if (path := "tokenizer_config.json") in sizes:
        config = json_files.read_members(read(path), path, ("auto_map", "tokenizer_class", "chat_template"))
    code = text_files.with_imports(vllm_files.code_named(config, "AutoTokenizer"), sizes, read)
    filled = {path for path, size in sizes.items() if size}
    name = str(config.get("tokenizer_class"))
    if not text_files.has_vocabulary(filled, name, code, read):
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
    files = list(filter(text_files.is_template, paths))
    yield from ((read(path), path) for path in files)
    in_json = {"tokenizer_config.json": None if files else in_config}
    if (path := "chat_template.json") in paths and any(p.endswith("processor_config.json") for p in paths):
        with contextlib.suppress(ModelstageError):  # Staging has refused that, if vLLM would open it.
            in_json[path] = json_files.read_members(read(path), path, ["chat_template"]).get("chat_template")
    for path, value in in_json.items():
        named = value if isinstance(value, list) else [{"template": value}]
        for text in (each.get("template") for each in named if isinstance(each, dict)):
            if isinstance(text, str):
                yield text.encode(errors="replace"), f"A chat template in {path}"
