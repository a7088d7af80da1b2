"""A check of tensor bytes that is cheap enough to run inside a timed stream."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

# Prime, and far below any request's size, so that a missing or misplaced range shows.
STRIDE = 16381
READ_WHOLE = 64 * 1024


def fingerprint(data: Any) -> list[int]:
    """Of a flat array of bytes: numpy's, or torch's on a GPU."""
    checksum = 0
    for part in (data,) if len(data) <= READ_WHOLE else (data[::STRIDE], data[-8:]):
        checksum = zlib.crc32(np.ascontiguousarray(part.cpu() if hasattr(part, "cpu") else part), checksum)
    return [len(data), checksum]


def fingerprints_in(directory: Path) -> dict[str, list[int]]:
    """Of each tensor in the directory's shards, by name."""
    found = {}
    for shard in directory.glob("*.safetensors"):
        content = np.memmap(shard, mode="r")
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        for name, entry in json.loads(content[8:start].tobytes()).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                found[name] = fingerprint(content[start + first : start + end])
    return found
