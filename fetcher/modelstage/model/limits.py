"""Bounds on untrusted input, all above the largest real models. docs/models.md lists them.

They keep the fetcher within the chart's 512Mi. tests/fetcher/staging/test_memory.py holds them to a real cap.
"""

import re

from modelstage.errors import ModelstageError, Reason
from modelstage.system.sizes import MIB

MAX_KEYS = 100_000
MAX_KEY_BYTES = 16 * MIB  # Of all the keys together.
MAX_FILES = 10_000  # Those that are staged or streamed.
MAX_PAGES = 10_000
MAX_DEPTH = 16
MAX_HEADER_BYTES = 48 * MIB
MAX_TOTAL_HEADER_BYTES = 72 * MIB
MAX_INDEX_BYTES = 56 * MIB
MAX_CHECKED_BYTES = 128 * MIB
MAX_TENSORS = 500_000
MAX_PARTS = 1_000_000
# Parsed JSON takes memory by its items rather than its bytes, so they are counted first.
MAX_JSON_MEMBERS = 1_400_000
MAX_JSON_ITEMS = 2_500_000
MAX_MODULES_BYTES = MIB
MAX_DIGEST_LIST_BYTES = 48 * MIB
MAX_SIGNATURE_BYTES = 16 * MIB
MAX_SHARD_NAME = 4096  # No path is longer.

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_WIDE_COPIES = 6  # One emoji gives a string four bytes a character, and it is made from two narrower copies.


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ModelstageError(
            Reason.LIMIT_EXCEEDED,
            f"Too many {what}: {amount:,}, where the limit is {limit:,}.",
            "No real model comes near this. Check that the URI names one model, and that it is sound.",
        )


def check_json(data: bytes, path: str) -> None:
    check(data.count(b":"), MAX_JSON_MEMBERS, f"JSON members in {path}")
    check(data.count(b",") + data.count(b"["), MAX_JSON_ITEMS, f"JSON items in {path}")


def text_size(data: bytes) -> int:
    """The size of JSON for the limits on bytes. A string that is not all ASCII counts several times."""
    if _is_ascii(data):
        return len(data)
    wide = sum(len(match[0]) for match in _STRING.finditer(data) if not _is_ascii(match[0]))
    return len(data) + (_WIDE_COPIES - 1) * wide


def _is_ascii(text: bytes) -> bool:
    return text.isascii() and b"\\u" not in text


def too_deep(path: str) -> ModelstageError:
    return ModelstageError(
        Reason.LIMIT_EXCEEDED, f"The JSON in {path} is nested too deeply to be read.", "Upload a sound copy."
    )
