"""How the processes of a node hold the cache's entries, and make room in it by evicting the others."""

import contextlib
import fcntl
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from modelstage.pieces.folder import TRAILER_BYTES
from modelstage.pieces.layout import size_in
from modelstage.status.logs import log
from modelstage.system.files import PRIVATE_FILE, is_writable, make_shared_folder, write_whole

LOCK_SECONDS = 10.0
"""Whoever holds a lock for longer may be frozen."""
TRASH = ".evicted-"
"""How the name of an entry begins between its eviction and its deletion."""
_WHOLE_CACHE = ""
_RESERVED = ".reserved"
_BLOCK = 4096
_ENTRY_BYTES = 2 * _BLOCK  # An entry's folder, and the note of its reservation.
_FREE_SHARE = 0.2  # Of the volume, where no size is given. The kubelet evicts pods below 15%.


class EntryLocks:
    """How a node's processes share the cache. The kernel releases the locks of one that dies.

    Each entry has a byte of one file, so holding hundreds takes one descriptor.
    """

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


def room_for(sizes: Iterable[int]) -> int:
    """What an entry with pieces of these sizes counts against the limit."""
    return _ENTRY_BYTES + sum(map(cost_of, sizes))


def cost_of(size: int) -> int:
    return -(-(size + TRAILER_BYTES) // _BLOCK) * _BLOCK


def make_room(
    folder: Path, locks: EntryLocks, held: set[str], most: int | None, wanted: Mapping[str, int], whole: bool
) -> dict[str, int]:
    """For `NodeCache.reserve`, while it is `alone`. This process has `held`, and `most` is the size limit."""
    if all(locks.is_held_by_another(e) and _reservation(folder / e) >= size for e, size in wanted.items()):
        return dict(wanted)  # Only the first of a model's readers has to count the whole cache.
    entries = _entries_by_last_use(folder)
    theirs = {name for name in entries if locks.is_held_by_another(name)}
    in_use = theirs | held
    unused = [name for name in entries if name not in in_use and not name.startswith(TRASH)]
    # A piece that entries share counts for the one that would be evicted last.
    used, shared, seen = {}, {}, set[int]()
    for name in [*sorted(in_use & {*entries}), *reversed(unused)]:
        used[name], shared[name] = _bytes_in(folder / name, seen)
    freed = sum(_bytes_in(folder / name, seen)[0] for name in entries if name.startswith(TRASH))
    charged = {
        name: shared[name] + size
        if name not in theirs and name not in held - wanted.keys()
        else max(shared[name] + size, _reservation(folder / name))
        for name, size in used.items()
    }
    volume = shutil.disk_usage(folder)
    limit = sum(used.values()) + freed + volume.free
    limit = min(limit, most) if most is not None else limit - int(volume.total * _FREE_SHARE)
    room = limit - sum(charged.values()) + sum(shared.values())
    growth = sum(max(0, size - charged.get(entry, 0)) for entry, size in wanted.items())
    if whole and growth > max(0, room + sum(used[name] for name in unused)):
        return {}
    for name in unused:
        if room >= growth:
            break
        if _evict(folder, locks, name):
            room += used[name]
            log.info("node_cache_evicted", entry=name, bytes=used[name])
    granted = {}
    for entry, size in wanted.items():
        more = max(0, min(room, size - charged.get(entry, 0)))
        if (total := charged.get(entry, 0) + more) >= _ENTRY_BYTES:
            make_shared_folder(folder / entry)
            write_whole(folder / entry / _RESERVED, b"%d" % total, mode=PRIVATE_FILE)
            granted[entry], room = min(size, total), room - more
    return granted


def _evict(folder: Path, locks: EntryLocks, entry: str) -> bool:
    """Under its lock, so that whoever comes to hold it now finds all of it or nothing."""
    if not (is_writable(folder / entry) and locks.seize(entry)):
        return False
    with contextlib.suppress(OSError):
        (folder / entry).rename(folder / f"{TRASH}{os.urandom(8).hex()}")
    locks.release(entry)
    return not (folder / entry).exists()


def _reservation(entry: Path) -> int:
    try:
        return int((entry / _RESERVED).read_bytes())
    except (OSError, ValueError):
        return 0


def _entries_by_last_use(folder: Path) -> list[str]:
    times = {}
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process is deleting what it has evicted.
            if entry.is_dir(follow_symlinks=False):
                times[entry.name] = entry.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__)


def _bytes_in(entry: Path, seen: set[int]) -> tuple[int, int]:
    """Its own bytes, and those of files whose inodes have been `seen`. It adds the others to that.

    Pieces count by their names, since there may be hundreds of thousands.
    """
    own, shared = _ENTRY_BYTES, 0
    with contextlib.suppress(OSError):
        for file in list(os.scandir(entry)):
            with contextlib.suppress(OSError):
                cost = 0 if file.name == _RESERVED else cost_of(size_in(file.name) or file.stat().st_size)
                if file.inode() in seen:
                    shared += cost
                else:
                    own += cost
                    seen.add(file.inode())
    return own, shared
