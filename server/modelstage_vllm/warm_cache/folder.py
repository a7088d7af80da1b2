"""The folder on this machine in which vLLM keeps its caches."""

import fcntl
import os
import shutil
import threading
import weakref
from pathlib import Path

import msgspec

from modelstage.system.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    make_private_folder,
    make_shared_folder,
    remove_abandoned,
    replacing,
    temporary_folder,
)
from modelstage_vllm.warm_cache.archive import check_stop, unpack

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
        make_private_folder(path.parent)
        make_shared_folder(path)
        remove_abandoned(path.parent, SCRATCH_PREFIX)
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
        with temporary_folder(self.path.parent, SCRATCH_PREFIX) as scratch:
            (unpacked := scratch / "unpacked").mkdir()
            unpack(archive, unpacked, stop)
            with replacing(self._receipt, scratch, PRIVATE_FILE) as receipt:
                receipt.write(_line(digest))
                for folder, _, names in os.walk(unpacked):
                    inside = Path(folder).relative_to(unpacked)
                    (self.path / inside).mkdir(PRIVATE_FOLDER, exist_ok=True)
                    for name in names:
                        check_stop(stop)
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
