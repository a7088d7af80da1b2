"""Works one check out from its bytes, which come in segments."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

from modelstage.integrity.checks import CRCS, HASHES, Check

Bytes = bytes | memoryview
IsSame = Callable[[Bytes], bool]
"""Whether other bytes equal a segment that is no longer at hand."""


class CrcTally:
    """Takes segments in any order, from several threads at once."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._crc = CRCS[check.algorithm]
        self._part = check.part_size or check.end or 1
        self._pieces: list[tuple[int, int, int]] = []

    def add(self, offset: int, data: Bytes) -> IsSame:
        pieces = self._cut(offset, memoryview(data))
        self._pieces.extend(pieces)
        return lambda other: self._cut(offset, memoryview(other)) == pieces

    def passed(self) -> bool:
        return self._check.value in self.values()

    def values(self) -> list[bytes]:
        crc, whole = self._crc, 0
        parts: dict[int, int] = {}
        for offset, size, value in sorted(self._pieces):
            whole = crc.combine(whole, value, size)
            parts[offset // self._part] = crc.combine(parts.get(offset // self._part, 0), value, size)
        composite = crc.of(b"".join(value.to_bytes(crc.size) for value in parts.values()))
        return [
            value.to_bytes(crc.size) for value in ([whole, composite] if self._check.part_size else [whole])
        ]

    def _cut(self, offset: int, data: memoryview) -> list[tuple[int, int, int]]:
        pieces = []
        while data:
            size = min(len(data), self._part - offset % self._part)
            pieces.append((offset, size, self._crc.of(data[:size])))
            offset, data = offset + size, data[size:]
        return pieces


class HashTally:
    """A segment that comes before its turn is copied, so give large ones in order."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._hash = HASHES[check.algorithm]()
        self._at = check.start
        self._early: dict[int, bytes] = {}
        self._lock = threading.Lock()

    def add(self, offset: int, data: Bytes) -> IsSame:
        with self._lock:
            if offset != self._at:
                self._early[offset] = kept = bytes(data)
                return lambda other: other == kept
            before = self._hash.copy()
            self._update(data)
            after = self._hash.digest()
            while self._at in self._early:
                self._update(self._early.pop(self._at))

        def is_same(other: Bytes) -> bool:
            again = before.copy()
            again.update(other)
            return bool(again.digest() == after)

        return is_same

    def passed(self) -> bool:
        return self._at == self._check.end and self._hash.digest() == self._check.value

    def values(self) -> list[bytes]:
        return [self._hash.digest()]

    def _update(self, data: Bytes) -> None:
        self._hash.update(data)
        self._at += len(data)


Tally = CrcTally | HashTally


def tally_for(check: Check) -> Tally:
    return CrcTally(check) if check.algorithm in CRCS else HashTally(check)


class FileTally:
    """All the checks of one file, which follow each other, for a reader that goes from start to end."""

    def __init__(self, checks: Iterable[Check]) -> None:
        self._tallies = [(check, tally_for(check)) for check in checks]
        self._at = self._next = 0

    def update(self, chunk: Bytes) -> None:
        data = memoryview(chunk)
        while data and self._next < len(self._tallies):
            check, tally = self._tallies[self._next]
            size = min(len(data), check.end - self._at)
            tally.add(self._at, data[:size])
            self._at, data = self._at + size, data[size:]
            self._next += self._at == check.end

    def failed(self) -> Check | None:
        return next((replace(c, found=t.values()[0]) for c, t in self._tallies if not t.passed()), None)


def first_failed(checks: Iterable[Check], chunks: Iterable[Bytes]) -> Check | None:
    tally = FileTally(checks)
    for chunk in chunks:
        tally.update(chunk)
    return tally.failed()
