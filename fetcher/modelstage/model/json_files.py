"""JSON as vLLM and transformers read it: UTF-8 text into Python's parser, so NaN passes and a BOM does not.

A document takes up to thirty times its size as Python objects, so only what is asked for is built.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.contents import text_fault
from modelstage.system.sizes import KIB, MIB

# vLLM takes an empty value in these for an absent file.
_MAY_BE_EMPTY = re.compile(r"modules\.json|sentence_.*|hf_quant_config\.json")
_EMPTY = re.compile(rb'\s*(null|false|0|""|\[\s*\]|\{\s*\})\s*')
_LARGEST_BUILT = 64 * KIB
_LARGEST_REWRITTEN = 16 * MIB


def check_json(data: bytes, path: str) -> None:
    """Refuse what vLLM could not read."""
    standard_json(data, path)
    opening, name = (rb"\[", "list") if path == "modules.json" else (rb"\{", "object")
    if not re.match(rb"\s*" + opening, data) and not (
        _MAY_BE_EMPTY.fullmatch(path) and _EMPTY.fullmatch(data)
    ):
        raise invalid_json(path, f"it holds no {name}")


def standard_json(data: bytes, path: str) -> bytes:
    """The document, checked, and without what Python's parser takes and msgspec does not, such as NaN."""
    if fault := text_fault(data):
        raise invalid_json(path, fault)
    if not data or data.isspace():
        raise invalid_json(path, "it is empty")
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        # The tokenizers library is as strict as msgspec.
        if path == "tokenizer.json" or len(data) > _LARGEST_REWRITTEN:
            raise invalid_json(path, str(error)) from None
        limits.check_json(data, path)
        return json.dumps(_build(data, path), ensure_ascii=False).encode(errors="replace")
    except RecursionError:
        raise limits.too_deep(path) from None
    return data


def read_members(data: bytes, path: str, names: Collection[str]) -> dict[str, Any]:
    """Those of an object's members that are named. A large value is given as an empty object."""
    limits.check_json(data, path)
    wanted = msgspec.defstruct("Wanted", [(name, msgspec.Raw, msgspec.Raw()) for name in names])
    try:
        found = msgspec.structs.asdict(msgspec.json.decode(standard_json(data, path), type=wanted))
    except msgspec.ValidationError:
        raise invalid_json(path, "it holds no object") from None
    return {
        name: _build(raw, path) if len(raw) <= _LARGEST_BUILT else {} for name, raw in found.items() if raw
    }


def read_modules(data: bytes, path: str) -> Any:
    limits.check(len(data), limits.MAX_MODULES_BYTES, f"bytes in {path}")
    return _build(standard_json(data, path), path)


def invalid_json(path: str, cause: str) -> ModelstageError:
    return ModelstageError(
        Reason.JSON_INVALID,
        f"{path} does not parse as vLLM would read it: {cause}.",
        "Save it as valid JSON in UTF-8 without a byte order mark, and upload it again.",
        path=path,
    )


def _build(text: bytes | msgspec.Raw, path: str) -> Any:
    try:
        return json.loads(bytes(text), parse_constant=lambda _: None)
    except ValueError as error:
        raise invalid_json(path, str(error)) from None
    except RecursionError:
        raise limits.too_deep(path) from None
