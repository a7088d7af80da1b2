"""Checks of a run's output. Those of tensors are cheap enough to run inside a timed load."""

import functools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from testbed.folder_store import HEAD
from testbed.process import Result

# Prime, and far below any request's size, so that a missing or misplaced range shows.
STRIDE = 16381
READ_WHOLE = 64 * 1024


class WrongOutputError(Exception):
    """A run failed or gave the wrong result, so its time means nothing."""


def succeeded(result: Result) -> Result:
    if result.code != 0:
        raise WrongOutputError(str(result))
    return result


def confirm_check(result: Result, check: str) -> None:
    """That the load verified every byte in this way, or with `none`, no byte."""
    (event,) = result.named("loaded")
    if event["check"] != check or (check != "none" and event["unverified_bytes"]):
        raise WrongOutputError(f"The load was not verified by {check}: {event}")


def confirm_tensors(found: dict[str, Any], expected: dict[str, Any]) -> None:
    if wrong := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
        raise WrongOutputError(f"{len(wrong)} tensors are wrong or missing, first {wrong[0]}.")


def split_axis(name: str) -> int:
    """The axis along which tensor parallelism divides a matrix. Each rank takes the whole of a vector."""
    return 1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0


def fingerprint(data: Any) -> int:
    """Of a flat array of bytes: numpy's, or torch's on a GPU."""
    checksum = len(data) & 0xFFFFFFFF
    for part in (data[:],) if len(data) <= READ_WHOLE else (data[::STRIDE], data[-8:]):
        checksum = zlib.crc32(np.ascontiguousarray(part.cpu() if hasattr(part, "cpu") else part), checksum)
    return checksum


@functools.cache
def fingerprints_in(folder: Path, ranks: int) -> list[dict[str, int]]:
    """For each rank, of its slice of each tensor in the folder's shards."""
    found: list[dict[str, int]] = [{} for _ in range(ranks)]
    for shard in folder.glob("*.safetensors"):
        content, (start, header) = np.asarray(np.memmap(shard, mode="r")), read_header(shard)
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            data, shape = content[start + first : start + end], entry["shape"]
            if len(shape) < 2:
                slices = [data] * ranks
            elif split_axis(name):
                slices = [columns.flat for columns in np.hsplit(data.reshape(shape[0], -1), ranks)]
            else:
                slices = data.reshape(ranks, -1)
            for of_rank, part in zip(found, slices, strict=True):
                of_rank[name] = fingerprint(part)
    return found


def read_header(shard: Path) -> tuple[int, dict[str, Any]]:
    """Where the data begins, and each tensor's entry, as the folder store serves the shard."""
    head = Path(f"{shard}{HEAD}")
    with (head if head.exists() else shard).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return file.tell(), header
