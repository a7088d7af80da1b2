"""All the digests of one file, from one pass over its bytes."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from modelstage.integrity.checks import HASHES, Check
from modelstage.integrity.digest_list import PART_HASH, ListedFile
from modelstage.integrity.tally import FileTally
from modelstage.stores.interface import GIT_BLOB
from modelstage.system.tasks import gather_or_cancel, in_thread


class FileHasher:
    """Makes the file's entry in the list. It also answers for `signed`, and for whole-file `checks`."""

    def __init__(
        self, size: int, part_sizes: tuple[int, ...], checks: Iterable[Check | None], signed: Sequence[Check]
    ) -> None:
        self.signed = FileTally(signed)
        self._size = size
        self._part_sizes = part_sizes
        self._parts = _Parts(part_sizes)
        self._hashes: dict[str, Any] = {"sha256": hashlib.sha256()}
        self._tallies: dict[Check, FileTally] = {}
        for check in filter(None, checks):
            if check.algorithm == GIT_BLOB:
                self._hashes[GIT_BLOB] = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
            elif check.algorithm != "sha256":
                self._tallies[check] = FileTally([check])

    async def update(self, data: memoryview) -> None:
        """SHA-256 has a thread to itself, since it is the slowest and cannot be split."""
        sha256, *others = self._hashes.values()

        def update_others() -> None:
            for each in (self._parts, self.signed, *others, *self._tallies.values()):
                each.update(data)

        await gather_or_cancel([in_thread(lambda: sha256.update(data)), in_thread(update_others)])

    @functools.cached_property
    def listed(self) -> ListedFile:
        parts = b"".join(self._parts.digests).hex()
        return ListedFile(self._size, self._hashes["sha256"].hexdigest(), self._part_sizes, parts)

    def passes(self, check: Check) -> bool:
        if tally := self._tallies.get(check):
            return not tally.failed()
        return self._hashes[check.algorithm].digest() == check.value


class _Parts:
    """A digest for each run of bytes of these sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.digests: list[bytes] = []
        self._sizes = iter(sizes)
        self._current, self._left = HASHES[PART_HASH](), next(self._sizes, 0)

    def update(self, data: memoryview) -> None:
        while data and self._left:
            piece, data = data[: self._left], data[self._left :]
            self._current.update(piece)
            self._left -= len(piece)
            if not self._left:
                self.digests.append(self._current.digest())
                self._current, self._left = HASHES[PART_HASH](), next(self._sizes, 0)
