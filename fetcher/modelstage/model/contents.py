"""Checks on what is in the small files: that they are real, and that vLLM can read their JSON."""

import codecs
import json
import re
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits

_LFS = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/")
_LINK = re.compile(rb"(\.\./)+blobs/[0-9a-f]{39,64}\s*")  # A shard's first read lacks its last byte.
# vLLM takes an empty value in these for an absent file.
_MAY_BE_EMPTY = re.compile(r"modules\.json|sentence_.*|hf_quant_config\.json")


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


def check_json(data: bytes, path: str) -> None:
    """Refuse what vLLM could not read. Well-formed JSON is checked without being built in memory."""
    try:
        data.decode()
        msgspec.json.decode(data, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        load_json(data, path)  # It decides, and names the cause.
        if path == "tokenizer.json":
            raise invalid_json(path, f"the tokenizers library takes no NaN or Infinity ({error})") from None
    opening, name = (rb"\[", "list") if path == "modules.json" else (rb"\{", "object")
    if not re.match(rb"\s*" + opening, data) and (not _MAY_BE_EMPTY.fullmatch(path) or load_json(data, path)):
        raise invalid_json(path, f"it holds no {name}")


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
        path=path,
    )
