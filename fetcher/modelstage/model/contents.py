"""Whether a small file is the file itself, and is text or JSON as vLLM and transformers read it.

They give UTF-8 text to Python's parser, so NaN passes and a byte order mark does not. A document takes up to
thirty times its size as Python objects, so only what is asked for is built.
"""

import codecs
import json
import re
from collections.abc import Collection
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.system.sizes import KIB, MIB

_LFS = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/")
_LINK = re.compile(rb"(\.\./)+blobs/[0-9a-f]{39,64}\s*")  # A shard's first read lacks its last byte.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zlib": rb"\x78[\x01\x9c\xda]",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ",
    "bzip2": rb"BZh\d1AY&SY",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_SHOWN_CHARACTERS = 300
# vLLM takes an empty value in these for an absent file.
_MAY_BE_EMPTY = re.compile(r"modules\.json|sentence_.*|hf_quant_config\.json")
_EMPTY = re.compile(rb'\s*(null|false|0|""|\[\s*\]|\{\s*\})\s*')
_LARGEST_BUILT = 64 * KIB
_LARGEST_REWRITTEN = 16 * MIB


def check_not_placeholder(start: bytes, path: str) -> None:
    if _LFS.match(start):
        what, remedy = "a Git LFS pointer", "Run `git lfs pull`, or use `hf download`, and upload again."
    elif _LINK.fullmatch(start):
        what, remedy = "the text of a symbolic link", "Upload again with a tool that follows links."
    else:
        return
    problem = f"{path} is {what}, not the file itself."
    raise ModelstageError(Reason.PLACEHOLDER_FILE, problem, remedy, path=path)


def compression_fault(start: bytes) -> str | None:
    method = next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, start)), None)
    return method and f"it is compressed with {method}"


def signature_fault(start: bytes) -> str | None:
    """What a file's first bytes hold against it, be it text or a binary vocabulary."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it is UTF-16, not UTF-8"
    if start.startswith(codecs.BOM_UTF8):
        return "it begins with a byte order mark"
    return compression_fault(start)


def text_fault(data: bytes, *, whole: bool = True) -> str | None:
    """Why a reader of plain UTF-8 would fail on these bytes, or misread them."""
    if fault := signature_fault(data):
        return fault
    if b"\0" in data[:4]:
        return "it is UTF-16 or binary, not UTF-8"
    decoder = codecs.getincrementaldecoder("utf-8")()
    for at in range(0, len(data), MIB):  # In pieces, since one emoji makes a string four times as large.
        start = at - len(decoder.getstate()[0])
        try:
            decoder.decode(data[at : at + MIB], whole and at + MIB >= len(data))
        except UnicodeDecodeError as error:
            return f"byte {start + error.start} is not UTF-8"
    return None


def shorten(text: str) -> str:
    """For a message. A name in a file can be as long as the file."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def check_json(data: bytes, path: str) -> None:
    """Refuse what vLLM could not read."""
    standard_json(data, path)
    opening, name = (rb"\[", "list") if path == "modules.json" else (rb"\{", "object")
    may_be_empty = _MAY_BE_EMPTY.fullmatch(path) and _EMPTY.fullmatch(data)
    if not (re.match(rb"\s*" + opening, data) or may_be_empty):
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
