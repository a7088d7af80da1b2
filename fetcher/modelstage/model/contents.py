"""Checks on what is in the small files: that they are real, and that vLLM can read their JSON."""

import codecs
import json
import posixpath
import re
from collections.abc import Collection
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits

_LFS = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/")
_LINK = re.compile(rb"(\.\./)+blobs/[0-9a-f]{40,64}\s*")
_READ_BY_VLLM = re.compile(
    r"(|adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_|quantize_|hf_quant_)config\.json"
    r"|(params|tokenizer|tekken|special_tokens_map|added_tokens|chat_template|modules)\.json"
    r"|sentence_\w+_config\.json|\d+_\w+/config\.json"
)
CONFIGS_WITH_CODE = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def check_not_placeholder(start: bytes, path: str) -> None:
    if _LFS.match(start):
        raise ModelstageError(
            Reason.PLACEHOLDER_FILE,
            f"{path} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull`, or use `hf download`, and upload again.",
        )
    if _LINK.fullmatch(start):
        raise ModelstageError(
            Reason.PLACEHOLDER_FILE,
            f"{path} is the text of a symbolic link, not the file itself.",
            "Upload again with a tool that follows links.",
        )


def is_read_by_vllm(path: str, others: Collection[str]) -> bool:
    """Whether a JSON file must parse. A broken one that nothing reads does not stop a local copy either."""
    return bool(_READ_BY_VLLM.fullmatch(path)) or (path == "vocab.json" and "tokenizer.json" not in others)


def check_json(data: bytes, path: str) -> None:
    """Refuse what vLLM could not read. Well-formed JSON is checked without being built in memory."""
    try:
        data.decode()
        msgspec.json.decode(data, type=msgspec.Raw)
    except (ValueError, RecursionError):
        load_json(data, path)  # It decides, and names the cause.
    if not re.match(rb"\s*" + (rb"\[" if path == "modules.json" else rb"\{"), data):
        raise invalid_json(path, "it holds no " + ("list" if path == "modules.json" else "object"))


def load_json(data: bytes, path: str) -> Any:
    """Read as vLLM and transformers do: UTF-8 text into Python's parser, so NaN passes and a BOM does not."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]:
        raise invalid_json(path, "it is UTF-16 or binary, not UTF-8")
    if data.startswith(codecs.BOM_UTF8):
        raise invalid_json(path, "it begins with a byte order mark")
    if not data.strip():
        raise invalid_json(path, "it is empty")
    limits.check_json(data, path)
    try:
        return json.loads(data.decode())
    except UnicodeDecodeError as error:
        raise invalid_json(path, f"byte {error.start} is not UTF-8") from None
    except ValueError as error:
        raise invalid_json(path, str(error)) from None
    except RecursionError:
        raise limits.too_deep(path) from None


def invalid_json(path: str, cause: str) -> ModelstageError:
    return ModelstageError(
        Reason.JSON_INVALID,
        f"{path} does not parse as vLLM would read it: {cause}.",
        "Save it as valid JSON in UTF-8 without a byte order mark, and upload it again.",
    )


def missing_code(config: dict[str, Any], paths: Collection[str]) -> list[str]:
    """The modules that the config's `auto_map` names but the model lacks. Nothing is imported."""
    auto_map = config.get("auto_map")
    targets = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    flat = [item for target in targets for item in (target if isinstance(target, list) else [target])]
    # "org/repo--module.Class" lives in another repository.
    modules = {item.rpartition(".")[0] + ".py" for item in flat if isinstance(item, str) and "--" not in item}
    return sorted(module for module in modules if module not in paths)


def missing_modules(modules: list[Any], paths: Collection[str]) -> list[str]:
    """The files that a sentence-transformers pipeline needs but lacks. vLLM would skip that step silently."""
    missing = []
    for module in modules:
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else None
        if kind in ("Pooling", "Dense"):
            needs = [["config.json"], ["model.safetensors", "pytorch_model.bin"]][
                : 2 if kind == "Dense" else 1
            ]
            for names in needs:
                choices = [posixpath.normpath(posixpath.join(str(module.get("path", "")), n)) for n in names]
                missing += [] if any(choice in paths for choice in choices) else choices[:1]
    return missing
