"""The folder on this machine in which vLLM keeps its caches, and how it is packed and unpacked."""

import fcntl
import os
import shutil
import tarfile
import threading
import weakref
from pathlib import Path

import msgspec

from modelstage.model.paths import is_safe
from modelstage.system import files
from modelstage.system.sizes import GIB, KIB

_MAX_UNPACKED_BYTES = 16 * GIB
_DISK_BLOCK = 4 * KIB
_UNNEEDED = {"precompiled_headers", "locks", "__pycache__"}  # A hit reads none of them.
SCRATCH_PREFIX = ".scratch-"


class UnusableError(Exception):
    """This start must do without a warm cache. The text says why."""


class CacheFolder:
    """Its path is part of vLLM's compile keys, so servers with one key and one --cache-dir share it.

    Each holds a lock for as long as it has this object. Beside the folder, KEY.restored lists what the
    last whole restore put there. All calls block.
    """

    def __init__(self, path: Path, *, alone: bool) -> None:
        """With `alone`, it starts empty and no other server may use it. Raises UnusableError."""
        self.path = path
        self._receipt = path.with_suffix(".restored")
        self._sharing = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        files.make_private_folder(path.parent)
        files.make_shared_folder(path)
        files.remove_abandoned(path.parent, SCRATCH_PREFIX)
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._lock)
        if not (self.empty_or_leave() if alone else self._take(fcntl.LOCK_SH)):
            raise UnusableError(f"another server uses {path}; give each its own --cache-dir")

    def holds(self, digest: str) -> bool:
        """Whether this archive was restored to its end, and each of its files still has its size."""
        try:
            with self._receipt.open("rb") as lines:
                if lines.readline() != _line(digest):
                    return False
                for line in lines:
                    name, size = msgspec.json.decode(line, type=tuple[str, int])
                    if (self.path / name).stat().st_size != size:
                        return False
        except (OSError, ValueError):
            return False
        return True

    def restore(self, archive: Path, digest: str, stop: threading.Event) -> None:
        """Each file arrives by a rename and none is deleted, since a server may be running on the folder."""
        with files.temporary_folder(self.path.parent, SCRATCH_PREFIX) as scratch:
            (unpacked := scratch / "unpacked").mkdir()
            unpack(archive, unpacked, stop)
            with files.replacing(self._receipt, scratch, files.PRIVATE_FILE) as receipt:
                receipt.write(_line(digest))
                for folder, _, names in os.walk(unpacked):
                    inside = Path(folder).relative_to(unpacked)
                    (self.path / inside).mkdir(files.PRIVATE_FOLDER, exist_ok=True)
                    for name in names:
                        _check_stop(stop)
                        target = Path(folder, name).replace(self.path / inside / name)
                        receipt.write(_line((str(inside / name), target.stat().st_size)))

    def empty_or_leave(self) -> bool:
        """Delete the contents. If another server uses them, give up our lock instead, and return False."""
        if not self._take(fcntl.LOCK_EX):
            self.leave()
            return False
        try:
            self._receipt.unlink(missing_ok=True)
            for path in self.path.iterdir():  # The folder itself stays, since it is the lock.
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        finally:
            fcntl.flock(self._lock, self._sharing)
        return True

    def leave(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _take(self, lock: int) -> bool:
        try:
            fcntl.flock(self._lock, lock | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            transient = path.suffix in (".lock", ".tmp") or not _UNNEEDED.isdisjoint(name.parts)
            if path.is_file() and not path.is_symlink() and not transient:
                tar.add(path, str(name))


def unpack(archive: Path, folder: Path, stop: threading.Event | None = None) -> None:
    """Into a new folder. Plain files with plain names are safe where Python has no data filter."""
    room = min(_MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free // 2)
    with tarfile.open(archive, "r:gz") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        for member in tar:
            _check_stop(stop)
            if not (member.isreg() and is_safe(member.name) and member.size >= 0):
                raise ValueError(f"{member.name!r} is not a plain file inside the cache")
            if (room := room - member.size - _DISK_BLOCK) < 0:
                raise ValueError("it unpacks to more than there is room for")
            member.mode = member.mode & 0o110 | 0o640
            tar.extract(member, folder)


def _check_stop(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise TimeoutError("the restore was called off")
