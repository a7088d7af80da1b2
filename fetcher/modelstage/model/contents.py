"""Checks on the bytes of a small file: that it is the file itself, and that it is text where text is due."""

import codecs
import re

from modelstage.errors import ModelstageError, Reason
from modelstage.system.sizes import MIB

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


def check_not_placeholder(start: bytes, path: str) -> None:
    if _LFS.match(start):
        raise ModelstageError(
            Reason.PLACEHOLDER_FILE,
            f"{path} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull`, or use `hf download`, and upload again.",
            path=path,
        )
    if _LINK.fullmatch(start):
        raise ModelstageError(
            Reason.PLACEHOLDER_FILE,
            f"{path} is the text of a symbolic link, not the file itself.",
            "Upload again with a tool that follows links.",
            path=path,
        )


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
    at = 0
    while at < len(data):  # In pieces, since one emoji makes a whole string four times as large.
        last = at + MIB >= len(data)
        try:
            at += codecs.utf_8_decode(data[at : at + MIB], "strict", whole and last)[1]
        except UnicodeDecodeError as error:
            return f"byte {at + error.start} is not UTF-8"
        if last:
            break
    return None


def unreadable_text(path: str, cause: str) -> ModelstageError:
    return ModelstageError(
        Reason.TEXT_UNREADABLE,
        f"{path} cannot be read as vLLM would read it: {cause}.",
        "Upload it as it was published: uncompressed, and any text in UTF-8 without a byte order mark.",
        path=path,
    )


def shorten(text: str) -> str:
    """For a message. A name in a file can be as long as the file."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
