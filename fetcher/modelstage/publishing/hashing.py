"""All the digests of one file, from one pass over its bytes."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from modelstage.integrity.checks import CRCS, HASHES, Check, Crc
from modelstage.integrity.digest_list import PART_HASH, ListedFile
from modelstage.stores.interface import GIT_BLOB
from modelstage.system.tasks import gather_or_cancel, in_thread


class FileHasher:
    """Makes the file's entry in the list. It can also answer for `checks`, each of the whole file."""

    def __init__(self, size: int, part_sizes: tuple[int, ...], checks: Iterable[Check | None]) -> None:
        self._size = size
        self._part_sizes = part_sizes
        self._sha256 = hashlib.sha256()
        self._parts = _Parts(part_sizes, HASHES[PART_HASH])
        self._checked = {c: _hashes_for(c) for c in checks if c and c.algorithm != "sha256"}

    async def update(self, data: memoryview) -> None:
        """SHA-256 has a thread to itself, since it is the slowest and cannot be split."""

        def update_others() -> None:
            for each in (self._parts, *itertools.chain(*self._checked.values())):
                each.update(data)

        await gather_or_cancel([in_thread(lambda: self._sha256.update(data)), in_thread(update_others)])

    @functools.cached_property
    def listed(self) -> ListedFile:
        parts = b"".join(self._parts.digests).hex()
        return ListedFile(self._size, self._sha256.hexdigest(), self._part_sizes, parts)

    def passes(self, check: Check) -> bool:
        return any(each.digest() == check.value for each in self._checked.get(check, [self._sha256]))


def part_digest(data: bytes) -> bytes:
    digest = HASHES[PART_HASH]()
    digest.update(data)
    return bytes(digest.digest())


class _Parts:
    """A digest for each run of bytes of these sizes."""

    def __init__(self, sizes: Sequence[int], new: Callable[[], Any]) -> None:
        self.digests: list[bytes] = []
        self._new = new
        self._sizes = iter(sizes)
        self._current, self._left = new(), next(self._sizes, 0)

    def update(self, data: memoryview) -> None:
        while data and self._left:
            piece, data = data[: self._left], data[self._left :]
            self._current.update(piece)
            self._left -= len(piece)
            if not self._left:
                self.digests.append(self._current.digest())
                self._current, self._left = self._new(), next(self._sizes, 0)

    def digest(self) -> bytes:
        """Of the digests, as S3 makes a composite checksum."""
        composite = self._new()
        composite.update(b"".join(self.digests))
        return bytes(composite.digest())


class _RunningCrc:
    """A CRC with the methods of a hash."""

    def __init__(self, crc: Crc) -> None:
        self._crc = crc
        self._value = 0

    def update(self, data: bytes | memoryview) -> None:
        self._value = self._crc.of(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._crc.size, "big")


def _hashes_for(check: Check) -> list[Any]:
    """The check passes if any of them gives its value."""
    if check.algorithm == GIT_BLOB:
        return [hashlib.sha1(b"blob %d\0" % check.size, usedforsecurity=False)]
    new = functools.partial(_RunningCrc, CRCS[check.algorithm])
    if not check.part_size:
        return [new()]
    sizes = [min(check.part_size, check.size - at) for at in range(0, check.size, check.part_size)]
    return [new(), _Parts(sizes, new)]
