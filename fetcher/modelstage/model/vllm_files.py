"""Which files vLLM reads, and when. A broken one that it never opens does not stop a local copy."""

import posixpath
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from modelstage.model import contents
from modelstage.model.plan import Plan
from modelstage.model.stages import DRAFT_COUNTS, TEXT_CONFIGS

_Read = Callable[[str], bytes]
_TEMPLATE = re.compile(r"(chat_template|additional_chat_templates/[^/]+)\.jinja")
_WORD_LIST = re.compile(r"(merges|dict|[^/]*vocab[^/]*)\.txt|bpe\.codes|[^/]+\.tokenizer")
_TIKTOKEN = re.compile(r"[^/]+\.tiktoken|tiktoken\.model")
_SENTENCEPIECE = re.compile(r"[^/]+\.(model(\.v\w+)?|spm)")  # Or tiktoken's text under such a name.
_VOCABULARY = re.compile(
    r"tokenizer(\.[^/]+)?\.jsonl?|[^/]*tekken[^/]*\.json|[^/]*vocab[^/]*\.(json|txt)"
    r"|[^/]+\.(model(\.v\w+)?|spm|tiktoken|tokenizer)"
)
_STANDARD_VOCABULARY = re.compile(
    r"(merges|dict|vocab)\.txt|bpe\.codes|(source|target)\.spm|[^/]+\.tiktoken"
    r"|(tokenizer|spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model(\.v\w+)?"
)
_WITHOUT_VOCABULARY = re.compile(r"(ByT5|Canine|Perceiver|Dia|Myt5)Tokenizer", re.IGNORECASE)
_CODE = re.compile(r"[^/]+\.py")
_OTHER_TEXT = (".json", ".jsonl", ".txt", ".jinja", ".py", ".yaml", ".yml", ".model", ".tiktoken")
_RELATIVE_IMPORT = re.compile(rb"(?:from|import)[ \t]+\.(\w{1,255})")
_QUOTED_NAME = re.compile(rb"""["']([\w.-]{1,255})(?=["'])""")

_KNOWN = re.compile(
    r"(|adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_|quantize_|hf_quant_)config\.json"
    r"|(params|tokenizer|tekken|vocab|special_tokens_map|added_tokens|chat_template|modules)\.json"
    r"|sentence_[\w-]+_config\.json|[^/]+/config\.json"
)
_PROCESSOR = ("preprocessor_config", "video_preprocessor_config", "processor_config", "chat_template")
_MULTIMODAL = {"vision_config", "audio_config", "thinker_config", "num_mel_bins"}
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CONFIG_MEMBERS = {
    *("auto_map", "added_tokens_decoder", "quantization", "quantization_config"),
    *("num_hidden_layers", *DRAFT_COUNTS, *TEXT_CONFIGS, *_MULTIMODAL),
}
"""All that is asked of any config."""
CONFIGS_WITH_CODE = [f"{kind}config.json" for kind in ("", "tokenizer_", "preprocessor_", "processor_")]


def is_text(path: str) -> bool:
    return any(kind.fullmatch(path) for kind in (_TEMPLATE, _WORD_LIST, _TIKTOKEN, _CODE))


def is_template(path: str) -> bool:
    return bool(_TEMPLATE.fullmatch(path))


def is_standard_vocabulary(path: str) -> bool:
    """Under any other name, a file is opened only by remote code that quotes it."""
    return bool(_STANDARD_VOCABULARY.fullmatch(path))


def fault_in(data: bytes, path: str, *, whole: bool, entry_point: bool) -> str | None:
    """Why transformers would fail on the file, or misread it. `entry_point` is code that a config names."""
    # Base64 and Python's import pass over a byte order mark. A template or word list takes it for text.
    if (
        _SENTENCEPIECE.fullmatch(path)
        or _TIKTOKEN.fullmatch(path)
        or (_CODE.fullmatch(path) and not entry_point)
        or is_template(path)
        or ("vocab" in path and path.endswith(".txt"))
    ):
        data = data.removeprefix(BOM_UTF8)
    if is_text(path):
        if _WORD_LIST.fullmatch(path) and b"\r" in data and b"\n" not in data:
            return "its lines end in a carriage return alone"
        blank = path == "merges.txt" and re.search(rb"\n\r?\n", data)
        return contents.text_fault(data, whole=whole) or ("it has an empty line" if blank else None)
    if _SENTENCEPIECE.fullmatch(path):
        return contents.signature_fault(data)
    return contents.compression_fault(data) if path.endswith(_OTHER_TEXT) else None


def code_run(configs: Iterable[Any], classes: str, paths: Collection[str], read: _Read) -> set[str]:
    """The modules of these classes that are there, and all that they import from their folder."""
    found = {module for module in code_named(configs, classes) if module in paths}
    unread = list(found)
    while unread:
        for match in _RELATIVE_IMPORT.finditer(read(unread.pop())):
            if (module := f"{match[1].decode()}.py") in paths and module not in found:
                found.add(module)
                unread.append(module)
    return found


def files_quoted(code: Collection[str], paths: Collection[str], read: _Read) -> set[str]:
    """The data files that these modules name."""
    named = (match[1].decode() for module in code for match in _QUOTED_NAME.finditer(read(module)))
    return {name for name in named if name in paths and not name.endswith(("config.json", ".py"))}


def has_vocabulary(paths: Collection[str], tokenizer_class: str, code: Collection[str], read: _Read) -> bool:
    """Whether the tokenizer has what it needs to encode. `code` is its own, if it brings any."""
    if any(map(_VOCABULARY.fullmatch, paths)) or _WITHOUT_VOCABULARY.match(tokenizer_class):
        return True
    # Remote code chooses its file's name, or works on bytes and asks for no file.
    return bool(code) and (
        bool(files_quoted(code, paths, read)) or not any(b"vocab_file" in read(module) for module in code)
    )


def may_be_read(path: str) -> bool:
    return bool(_KNOWN.fullmatch(path))


def sizes_in(folder: Path) -> dict[str, int]:
    """Of the files that lie where vLLM looks for a config or a tokenizer."""
    found = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
    return {str(path.relative_to(folder)): path.stat().st_size for path in found if path.is_file()}


def has_mistral_tokenizer(paths: Collection[str]) -> bool:
    """Whether vLLM chooses it for a folder of these files."""
    return any(path.startswith("consolidated") for path in paths) and any(
        path == "tekken.json" or path.startswith("tokenizer.model.v") for path in paths
    )


def files_read(plan: Plan, load: Callable[[str], Any]) -> set[str]:
    """The files that vLLM opens if they are there. `load` gives a file's value, or None."""
    if plan.kind == "adapter":
        return {"adapter_config.json"}
    mistral = any(path.startswith("consolidated") for path in plan.shards)
    if has_mistral_tokenizer(plan.objects):
        names = ["tekken"]
        texts = {path for path in plan.files if path.startswith("tokenizer.model.v")}
    else:
        names = ["tokenizer_config", "tokenizer" if "tokenizer.json" in plan.files else "vocab"]
        if "added_tokens_decoder" not in _object(load("tokenizer_config.json")):
            names += ["special_tokens_map", "added_tokens"]
        texts = set(filter(is_template, plan.files))
        if "tokenizer.json" not in plan.files:
            texts.update(filter(is_standard_vocabulary, plan.files))
    if plan.kind == "tokenizer":
        return texts | {f"{name}.json" for name in names}

    main = "params" if mistral and "params.json" in plan.files else "config"
    config = _object(load(f"{main}.json"))
    names += [main, "generation_config", "modules"]
    if config.get("quantization_config") is None:
        names.append("hf_quant_config")
    if config.keys() & _MULTIMODAL:
        names += _PROCESSOR
    return {
        *texts,
        *(f"{name}.json" for name in names),
        *(path for path in plan.files if path.startswith("sentence_")),
        *(_inside(folder, "config.json") for _, folder in _modules(load("modules.json"))),
    }


def code_named(configs: Iterable[Any], classes: str = "") -> set[str]:
    """The modules that the configs' `auto_map` names, for the classes that match. Nothing is imported."""
    maps = (_object(config).get("auto_map") for config in configs)
    by_class = (each if isinstance(each, dict) else {"AutoTokenizer": each} for each in maps)
    targets = [target for each in by_class for name, target in each.items() if re.match(classes, name)]
    flat = [item for target in targets for item in (target if isinstance(target, list) else [target])]
    # "org/repo--module.Class" lives in another repository.
    return {item.rpartition(".")[0] + ".py" for item in flat if isinstance(item, str) and "--" not in item}


def missing_modules(modules: Any, paths: Collection[str]) -> list[str]:
    """The files that a sentence-transformers pipeline needs but lacks."""
    missing = []
    for kind, folder in _modules(modules):
        for names in [("config.json",), _WEIGHTS] if kind == "Dense" else [("config.json",)]:
            if not any(_inside(folder, name) in paths for name in names):
                missing.append(_inside(folder, names[0]))
    return missing


def _modules(modules: Any) -> list[tuple[str, str]]:
    """The kind and folder of each step that has files of its own."""
    steps = map(_object, modules if isinstance(modules, list) else [])
    named = ((str(step.get("type")).rpartition(".")[2], str(step.get("path", ""))) for step in steps)
    return [(kind, folder) for kind, folder in named if kind in ("Pooling", "Dense")]


def _inside(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name))


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
