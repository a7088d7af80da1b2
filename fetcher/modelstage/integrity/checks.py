"""What bytes must hash to, by a store, a digest list or a signature, and working that out as they come."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import blake3
from awscrt import checksums
from zlib_ng import zlib_ng


class Crc(NamedTuple):
    """`of(data, earlier)` continues a CRC, and `combine(first, second, second_size)` joins two."""

    size: int
    of: Callable[..., int]
    combine: Callable[[int, int, int], int]


# All of these release the GIL.
CRCS = {
    "crc64nvme": Crc(8, checksums.crc64nvme, checksums.combine_crc64nvme),
    "crc32c": Crc(4, checksums.crc32c, checksums.combine_crc32c),
    "crc32": Crc(4, zlib_ng.crc32, checksums.combine_crc32),  # awscrt's own is many times slower on x86.
}
HASHES: dict[str, Callable[[], Any]] = {
    "sha256": hashlib.sha256,
    "blake2b": hashlib.blake2b,
    "blake3": blake3.blake3,
    "md5": lambda: hashlib.md5(usedforsecurity=False),
}


@dataclass(frozen=True, slots=True)
class Check:
    """The bytes of a file from `start` up to `end` must hash to `value`."""

    start: int
    end: int
    algorithm: str
    """A name in CRCS or HASHES."""
    value: bytes
    part_size: int = 0
    """Set if the value may be a composite: the CRC of the CRCs of an upload's parts, of this size each."""
    found: bytes = b""
    """In a check that has failed, what the bytes hashed to. So two failures are equal if their bytes were."""

    @property
    def size(self) -> int:
        return self.end - self.start


Bytes = bytes | memoryview


class CrcTally:
    """Takes one check's bytes in segments, in any order, from several threads at once."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._crc = CRCS[check.algorithm]
        self._part = check.part_size or check.end or 1
        self._pieces: list[tuple[int, int, int]] = []

    def add(self, offset: int, data: Bytes) -> Check:
        """Returns the check that these bytes pass by themselves, which takes no second pass over them."""
        at, rest, whole = offset, memoryview(data), 0
        while rest:
            size = min(len(rest), self._part - at % self._part)
            self._pieces.append((at, size, value := self._crc.of(rest[:size])))
            at, rest, whole = at + size, rest[size:], self._crc.combine(whole, value, size)
        return Check(offset, at, self._check.algorithm, whole.to_bytes(self._crc.size))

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


class HashTally:
    """Takes one check's bytes in order."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._hash = HASHES[check.algorithm]()
        self._at = check.start

    def add(self, offset: int, data: Bytes) -> None:
        assert offset == self._at
        self._hash.update(data)
        self._at += len(data)

    def passed(self) -> bool:
        return self._at == self._check.end and self._hash.digest() == self._check.value

    def values(self) -> list[bytes]:
        return [self._hash.digest()]


Tally = CrcTally | HashTally


def tally_for(check: Check) -> Tally:
    return CrcTally(check) if check.algorithm in CRCS else HashTally(check)


def check_of(data: Bytes, start: int) -> Check:
    """One that only these bytes pass."""
    return Check(start, start + len(data), "blake3", blake3.blake3(data).digest())


class FileTally:
    """Checks of one file that follow each other, for a reader that goes on from `start`."""

    def __init__(self, checks: Iterable[Check], start: int = 0) -> None:
        self._tallies = [(check, tally_for(check)) for check in checks]
        self._at, self._next = start, 0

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


def first_failed(checks: Iterable[Check], chunks: Iterable[Bytes], start: int = 0) -> Check | None:
    tally = FileTally(checks, start)
    for chunk in chunks:
        tally.update(chunk)
    return tally.failed()
