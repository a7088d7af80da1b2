"""Hashes a staged model's files and parses its headers once for the pod, not once for each rank.

The first process to ask leaves the result in the state directory. The others take it for as long as no staged
file has been touched.
"""

import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError
from modelstage.model.paths import MANIFEST_NAME
from modelstage.staged import Manifest, StagedModel, read_manifest
from modelstage.system.files import PRIVATE_FILE, make_private_folder, try_lock, write_whole
from modelstage.system.sizes import MIB

FORMAT = 1
_LOCK_SECONDS = 30.0  # Whoever holds it for longer may be frozen.
_MAX_BYTES = 8 * MIB  # Head start leaves little more free on a volume that it shares.

Stamps = dict[str, tuple[int, int, int, int]]


class _Result(msgspec.Struct):
    """The file in the state directory."""

    format: int
    stamps: Stamps
    tensors: dict[str, bytes]
    """By shard, packed."""


def open_cached(path: str | os.PathLike[str], state_dir: Path | None) -> StagedModel:
    """As `StagedModel.open`. Without a state directory that works, each process checks for itself."""
    folder = Path(os.path.abspath(path))
    if state_dir:
        file = state_dir / "checked" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
        # `StagedModel.open` waits for an update that is under way, and names what is wrong.
        with contextlib.suppress(OSError, ModelstageError):
            manifest = read_manifest(folder)
            make_private_folder(file.parent)
            with _locked(file.parent):
                return _from_cache(folder, manifest, file) or _check(folder, manifest, file)
    return StagedModel.open(folder)


def _from_cache(folder: Path, manifest: Manifest, file: Path) -> StagedModel | None:
    try:
        result = msgspec.msgpack.decode(file.read_bytes(), type=_Result)
    except (OSError, ValueError):
        return None
    if (result.format, result.stamps) != (FORMAT, _stamps(folder, manifest)):
        return None
    # Read again, since an update may have come between the first look and the stamps.
    parsed = {path: zlib.decompress(packed) for path, packed in result.tensors.items()}
    return StagedModel(folder, manifest, parsed) if read_manifest(folder) == manifest else None


def _check(folder: Path, manifest: Manifest, file: Path) -> StagedModel:
    stamps = _stamps(folder, manifest)  # First, so that a change during the check outdates the result.
    staged = StagedModel.open(folder)
    for path in staged.manifest.shards:
        staged.reads([path])
    tensors = {path: zlib.compress(packed, 1) for path, packed in staged.parsed.items()}
    data = msgspec.msgpack.encode(_Result(FORMAT, stamps, tensors))
    if len(data) <= _MAX_BYTES:
        with contextlib.suppress(OSError):
            write_whole(file, data, mode=PRIVATE_FILE)
    return staged


def _stamps(folder: Path, manifest: Manifest) -> Stamps:
    """No write leaves a file's change time as it was."""
    found = {name: (folder / name).stat() for name in (MANIFEST_NAME, *manifest.files)}
    return {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found.items()}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        with try_lock(folder) as ours:
            if ours or time.monotonic() > deadline:
                yield
                return
        time.sleep(0.002)
