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
from modelstage.system.sizes import KIB

# vLLM takes an empty value in these for an absent file.
_MAY_BE_EMPTY = re.compile(r"modules\.json|sentence_.*|hf_quant_config\.json")
_EMPTY = re.compile(rb'\s*(null|false|0|""|\[\s*\]|\{\s*\})\s*')
_CONSTANTS = [re.compile(name + rb"(?=\s*[,\]}])") for name in (b"NaN", b"Infinity", b"-Infinity")]
# A whole pair is standard, and is matched only so that its halves are not.
_SURROGATE = re.compile(rb"\\u(?:[dD][89abAB]..\\u[dD][c-fC-F]|(?P<lone>[dD])[89a-fA-F])")
_LARGEST_BUILT = 64 * KIB


def check_json(data: bytes, path: str) -> None:
    """Refuse what vLLM could not read."""
    standard_json(data, path)
    opening, name = (rb"\[", "list") if path == "modules.json" else (rb"\{", "object")
    if not re.match(rb"\s*" + opening, data) and not (
        _MAY_BE_EMPTY.fullmatch(path) and _EMPTY.fullmatch(data)
    ):
        raise invalid_json(path, f"it holds no {name}")


def standard_json(data: bytes, path: str) -> bytes | bytearray:
    """The document, checked, and with stand-ins for what Python's parser takes and msgspec does not."""
    if fault := text_fault(data):
        raise invalid_json(path, fault)
    if not data or data.isspace():
        raise invalid_json(path, "it is empty")
    if not (fault := _syntax_fault(data, path)):
        return data
    limits.check_json(data, path)
    standard = bytearray(data)
    for constant in _CONSTANTS:
        for match in constant.finditer(data):
            standard[match.start() : match.end()] = b"[]".ljust(len(match[0]))
    for match in _SURROGATE.finditer(data):
        if match["lone"]:
            standard[match.start("lone")] = ord("0")
    if remaining := _syntax_fault(standard, path):
        raise invalid_json(path, remaining)
    if path == "tokenizer.json":
        raise invalid_json(path, f"the tokenizers library takes no NaN or Infinity ({fault})")
    return standard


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


def _build(text: bytes | bytearray | msgspec.Raw, path: str) -> Any:
    try:
        return json.loads(bytes(text))
    except ValueError as error:  # A number of thousands of digits.
        raise invalid_json(path, str(error)) from None
    except RecursionError:
        raise limits.too_deep(path) from None


def _syntax_fault(data: bytes | bytearray, path: str) -> str | None:
    def line_and_column(byte: re.Match[str]) -> str:
        at = int(byte[1])
        line, column = data.count(b"\n", 0, at) + 1, at - data.rfind(b"\n", 0, at)
        return f"at line {line} column {column}"

    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        return re.sub(r"\(byte (\d+)\)", line_and_column, str(error).removeprefix("JSON is malformed: "))
    except RecursionError:
        raise limits.too_deep(path) from None
    return None
