"""What judging a model takes in memory, estimated before it is taken.

Each limit alone fits a small container, but their sum does not, so they share one budget. The costs are
CPython's, rounded up. tests/fetcher/staging/test_memory.py holds them to a real cap.
"""

import sys
from collections.abc import Collection, Mapping

import msgspec

from modelstage.model import limits
from modelstage.model.listing import StoredObject

_PER_FILE = 3500  # Its task, paths and entries in two listings and two manifests.
PER_SHARD = 3000  # On top of that.
_PER_SKIPPED_KEY = 800
_COPIES_OF_A_FILE_KEY = 12
_COPIES_OF_A_SKIPPED_KEY = 5
_COPIES_IN_A_MANIFEST = 4
_PER_NAME = 64  # A place in a dict that is growing.
_PER_MEMBER = 130
_PER_CONTAINER = 200
_PER_ITEM = 56
# A string with one emoji takes four bytes a character, and is made from two narrower copies.
_WIDEST_TEXT = 6
_TENSOR_FIELDS = (b'"dtype":', b'"shape":', b'"data_offsets":')


class MemoryBudget:
    """All that is kept, plus the largest single step, stays within the limit.

    Neither figure ever falls, so the verdict does not depend on the order in which a store answers.
    """

    def __init__(self) -> None:
        self._kept = 0
        self._largest_step = 0

    def keep(self, size: int, what: str) -> None:
        self._kept += size
        self.check(self._largest_step, what)

    def step(self, size: int, what: str) -> None:
        """Memory that is given back before the next step begins."""
        self._largest_step = max(self._largest_step, size)
        self.check(self._largest_step, what)

    def check(self, size: int, what: str) -> None:
        """Memory that is given back before anything more is kept."""
        limits.check(self._kept + size, limits.MAX_MEMORY, f"bytes of memory to check the model, with {what}")


def listing_cost(
    files: Mapping[str, StoredObject], shards: Mapping[str, StoredObject], skipped: Collection[str]
) -> int:
    staged = {**files, **shards}
    # A skipped key is known by its path alone, but has the same folder before it.
    folder = next((stored.key.removesuffix(path) for path, stored in staged.items()), "")
    return (
        sum(_PER_FILE + _COPIES_OF_A_FILE_KEY * _text_cost(s.key + s.etag) for s in staged.values())
        + PER_SHARD * len(shards)
        + sum(_PER_SKIPPED_KEY + _COPIES_OF_A_SKIPPED_KEY * _text_cost(folder + path) for path in skipped)
    )


def names_cost(names: Collection[str]) -> int:
    return sum(map(sys.getsizeof, names)) + _PER_NAME * len(names)


def skips_cost(names: Collection[str]) -> int:
    """Beyond the names themselves: the earlier manifest's copy, and the text of the new one."""
    return names_cost(names) + _COPIES_IN_A_MANIFEST * len(msgspec.json.encode(names))


def index_cost(text: bytes) -> int:
    members = text.count(b":")
    items, containers = max(0, text.count(b",") - members), text.count(b"[") + text.count(b"{")
    strings = len(text) * (1 if _is_plain(text) else _WIDEST_TEXT)
    return strings + _PER_MEMBER * members + _PER_ITEM * items + _PER_CONTAINER * containers


def header_cost(text: bytes) -> int:
    plain = _is_plain(text)
    # A tensor's own fields make no members. Where there are escapes, other names can look like them.
    fields = sum(map(text.count, _TENSOR_FIELDS)) if plain else 0
    members, items = text.count(b":") - fields, max(0, text.count(b",") - fields)
    return len(text) * (1 if plain else _WIDEST_TEXT) + _PER_CONTAINER * members + _PER_ITEM * items


def _text_cost(text: str) -> int:
    """Other characters widen a string, or are escaped in a report."""
    return len(text) * (1 if text.isascii() and text.isprintable() else _WIDEST_TEXT)


def _is_plain(text: bytes) -> bool:
    return text.isascii() and b"\\" not in text
