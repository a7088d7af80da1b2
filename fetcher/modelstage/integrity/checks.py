"""What bytes must hash to, whoever says so: a store, a digest list or a signature."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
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
