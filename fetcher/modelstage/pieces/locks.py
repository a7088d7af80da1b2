"""The locks by which the processes of a node share its cache. The kernel releases those of one that dies."""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from modelstage.system.files import PRIVATE_FILE

LOCK_SECONDS = 10.0
"""Whoever holds a lock for longer may be frozen."""
_WHOLE_CACHE = ""


class EntryLocks:
    """Each entry has a byte of one file, so holding hundreds takes one descriptor."""

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        self._descriptor = os.open(path, mode | os.O_NOFOLLOW)

    @classmethod
    def for_writing(cls, path: Path) -> Self:
        if not path.exists():
            # It appears with its mode, or a process of another user might find it closed.
            unfinished = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
            unfinished.touch(0o600)
            with contextlib.suppress(FileExistsError):
                unfinished.chmod(path.parent.stat().st_mode & PRIVATE_FILE)
                path.hardlink_to(unfinished)
            unfinished.unlink()
        return cls(path, os.O_RDWR)

    @classmethod
    def for_reading(cls, path: Path) -> Self:
        """These can only hold entries."""
        return cls(path, os.O_RDONLY | os.O_NONBLOCK)

    def hold(self, entry: str, deadline: float) -> None:
        """Waits while the entry is being evicted."""
        self._wait_for(entry, fcntl.F_RDLCK, deadline)

    def is_held_by_another(self, entry: str) -> bool:
        return self._control(fcntl.F_OFD_GETLK, entry, fcntl.F_WRLCK) != fcntl.F_UNLCK

    def seize(self, entry: str) -> bool:
        """False if another process holds it."""
        return self._lock(entry, fcntl.F_WRLCK)

    def release(self, entry: str) -> None:
        self._lock(entry, fcntl.F_UNLCK)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """One process at a time makes room."""
        if not self._wait_for(_WHOLE_CACHE, fcntl.F_WRLCK, time.monotonic() + LOCK_SECONDS):
            raise OSError(f"another process has kept {self._path} locked")
        try:
            yield
        finally:
            self.release(_WHOLE_CACHE)

    def close(self) -> None:
        os.close(self._descriptor)

    def _wait_for(self, entry: str, kind: int, deadline: float) -> bool:
        while not self._lock(entry, kind):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def _lock(self, entry: str, kind: int) -> bool:
        try:
            self._control(fcntl.F_OFD_SETLK, entry, kind)
        except OSError:
            return False
        return True

    def _control(self, command: int, entry: str, kind: int) -> int:
        request = struct.pack("hhqqi", kind, os.SEEK_SET, int.from_bytes(os.fsencode(entry)[:7]), 1, 0)
        return int(struct.unpack_from("h", fcntl.fcntl(self._descriptor, command, request))[0])
