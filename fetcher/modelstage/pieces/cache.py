"""The node cache: pieces that outlive the pod, under a size limit. docs/node-cache.md describes it.

It is a folder of entries, such as the pieces of one shard. A process holds the entries that it uses, and
reserves room for them before it writes. Room is made by evicting the entries that nobody holds.
"""

import concurrent.futures
import contextlib
import fcntl
import functools
import itertools
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from modelstage.pieces.folder import TRAILER_BYTES, PieceFolder
from modelstage.pieces.layout import FORMAT, Piece, size_in
from modelstage.status.logs import log
from modelstage.system.files import (
    PRIVATE_FILE,
    is_writable,
    make_private_folder,
    make_shared_folder,
    write_whole,
)
from modelstage.system.resources import is_memory_backed, memory_headroom, writes_are_piling_up
from modelstage.system.tasks import in_background

LOCK_SECONDS = 10.0
"""Whoever holds a lock for longer may be frozen."""
_WHOLE_CACHE = ""
_LOCKS = "locks"
_RESERVED = ".reserved"
_TRASH = ".evicted-"
_DELETE_SECONDS = 1.0
_BLOCK = 4096
ENTRY_BYTES = 2 * _BLOCK
"""An entry's folder, and the note of its reservation."""
_FREE_SHARE = 0.2  # Of the volume, where no size is given. The kubelet evicts pods below 15%.
_PACE_SECONDS = 0.05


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


class NodeCache(PieceFolder):
    """Close it, or its entries stay held. A volume that cannot be written is only read."""

    def __init__(
        self, root: Path, size: int | None, patience: float, *, keep_free: int | None = None
    ) -> None:
        """A cache in memory leaves this process `keep_free`: by default, half of what it has now."""
        super().__init__(root / f"format-{FORMAT}", patience)
        self._size = size
        self._keep_free = memory_headroom() // 2 if keep_free is None else keep_free
        self.is_in_memory = is_memory_backed(root)
        self._held: set[str] = set()
        self._admitted: set[str] = set()
        self._paced_at, self._keeps_up = 0.0, True
        self._locks: EntryLocks | None = None
        self._deletions: list[concurrent.futures.Future[None]] = []
        self.failure: OSError | None = None
        """Why it is only read."""
        try:
            make_private_folder(self.path)
            self._locks = EntryLocks.for_writing(self.path / _LOCKS)
        except OSError as error:
            self.stop_writing(error)
            with contextlib.suppress(OSError):  # Such locks can still hold entries.
                self._locks = EntryLocks(self.path / _LOCKS, os.O_RDONLY | os.O_NONBLOCK)

    def path_of(self, piece: Piece) -> Path:
        return self.path / piece.identity / piece.name

    def hold(self, entries: list[str]) -> None:
        """Keep them from eviction, and mark them as used. The last will be the first to go."""
        now, deadline = time.time_ns(), time.monotonic() + LOCK_SECONDS
        for number, entry in enumerate(entries):
            if self._locks:
                self._locks.hold(entry, deadline)
            self._held.add(entry)
            with contextlib.suppress(OSError):
                try:
                    os.utime(self.path / entry, ns=(now - number, now - number))
                except PermissionError:  # Only its owner may choose the time.
                    os.utime(self.path / entry)

    def names_in(self, entries: list[str]) -> set[str]:
        """Of their pieces, and of claims on them."""
        return {name for entry in entries for name in _names(self.path / entry)}

    def has(self, piece: Piece) -> bool:
        """Whether it is whole. Unlike `look`, this changes nothing."""
        try:
            return self.path_of(piece).lstat().st_size == piece.size + TRAILER_BYTES
        except OSError:
            return False

    def read(self, piece: Piece) -> bytes:
        """Raises OSError unless it is whole and sound. One that is damaged is discarded."""
        with self.open(piece) as file:
            try:
                data = os.pread(file.descriptor, piece.size, 0)
                file.check(data)
            except OSError as error:
                log.warning("node_cache_damaged", folder=self.path.parent, cause=str(error))
                self.discard(piece)
                raise
        return data

    def is_sound(self, piece: Piece) -> bool:
        try:
            self.read(piece)
        except OSError:
            return False
        return True

    def admit(self, shards: list[list[Piece]]) -> None:
        """Hold these, each with all of its pieces, and reserve room for as many of the first as fit."""
        shards = [pieces for pieces in shards if pieces]
        entries = [pieces[0].identity for pieces in shards]
        self.hold(entries)
        found = self.names_in(entries)
        self._admitted |= found  # A damaged piece may be written again.
        missing = {
            e: [p for p in each if p.name not in found] for e, each in zip(entries, shards, strict=True)
        }
        if not any(missing.values()):
            return
        whole = {e: room_for(p.size for p in each) for e, each in zip(entries, shards, strict=True)}
        granted = self.reserve(whole)
        for entry, pieces in missing.items():
            left = granted.get(entry, 0) - whole[entry] + sum(_cost(piece.size) for piece in pieces)
            totals = itertools.accumulate(_cost(piece.size) for piece in pieces)
            self._admitted.update(p.name for p, total in zip(pieces, totals, strict=True) if total <= left)
        if self.is_writable and (beyond := sum(whole.values()) - sum(granted.values())) > 0:
            log.warning("node_cache_too_small", folder=self.path.parent, bytes_left_out=beyond)

    def reserve(self, wanted: Mapping[str, int], *, whole: bool = False) -> dict[str, int]:
        """Make these held entries, in order, and return how many bytes each may now take in all.

        With `whole`, a part is of no use, so nothing is evicted or made unless all of them fit.
        """
        if not (self.is_writable and self._locks):
            return {}
        try:
            with self._locks.alone():
                granted = self._reserve(self._locks, wanted, whole)
            if trash := list(self.path.glob(f"{_TRASH}*")):
                # Deleting is faster than writing, so a load need not wait for hundreds of GB to go.
                self._deletions.append(in_background(functools.partial(_delete, trash)))
                concurrent.futures.wait(self._deletions, _DELETE_SECONDS)
        except OSError as error:
            self.stop_writing(error)
            return {}
        return granted

    def takes(self, piece: Piece) -> bool:
        """Whether room is reserved for it."""
        return self.is_writable and piece.name in self._admitted

    def keeps_up(self) -> bool:
        """False while a write would have to wait for the disk, or would take memory that is needed."""
        if time.monotonic() - self._paced_at > _PACE_SECONDS:
            self._paced_at = time.monotonic()
            self._keeps_up = (
                memory_headroom() > self._keep_free if self.is_in_memory else not writes_are_piling_up()
            )
        return self._keeps_up

    @property
    def is_writable(self) -> bool:
        return self.failure is None

    def stop_writing(self, error: OSError) -> None:
        if self.is_writable:
            log.warning("node_cache_unwritable", folder=self.path.parent, cause=str(error))
            self.failure = error

    def close(self) -> None:
        if self._locks:
            self._locks.close()
            self._locks = None
        concurrent.futures.wait(self._deletions, LOCK_SECONDS)

    def _reserve(self, locks: EntryLocks, wanted: Mapping[str, int], whole: bool) -> dict[str, int]:
        if all(locks.is_held_by_another(e) and self._reservation(e) >= size for e, size in wanted.items()):
            return dict(wanted)  # Of a node's ranks, only the first has to count the whole cache.
        entries = [entry for entry in os.scandir(self.path) if entry.is_dir(follow_symlinks=False)]
        entries.sort(key=lambda entry: entry.stat().st_mtime_ns)  # By their last use.
        used = {entry.name: _bytes_in(Path(entry)) for entry in entries}
        freed = sum(used.pop(name) for name in list(used) if name.startswith(_TRASH))
        theirs = {name for name in used if locks.is_held_by_another(name)}
        charged = {
            n: max(size, self._reservation(n)) if n in theirs or n in self._held - wanted.keys() else size
            for n, size in used.items()
        }
        volume = shutil.disk_usage(self.path)
        limit = sum(used.values()) + freed + volume.free
        limit = min(limit, self._size) if self._size is not None else limit - int(volume.total * _FREE_SHARE)
        room = limit - sum(charged.values())
        growth = sum(max(0, size - charged.get(entry, 0)) for entry, size in wanted.items())
        unused = [name for name in used if name not in theirs and name not in self._held]
        if whole and growth > max(0, room + sum(used[name] for name in unused)):
            return {}
        for name in unused:
            if room >= growth:
                break
            if self._evict(locks, name):
                room += used[name]
                log.info("node_cache_evicted", entry=name, bytes=used[name])
        granted = {}
        for entry, size in wanted.items():
            more = max(0, min(room, size - charged.get(entry, 0)))
            if (total := charged.get(entry, 0) + more) >= ENTRY_BYTES:
                make_shared_folder(self.path / entry)
                write_whole(self.path / entry / _RESERVED, b"%d" % total, mode=PRIVATE_FILE)
                granted[entry], room = min(size, total), room - more
        return granted

    def _evict(self, locks: EntryLocks, entry: str) -> bool:
        """Under its lock, so that whoever comes to hold it now finds all of it or nothing."""
        if not (is_writable(self.path / entry) and locks.seize(entry)):
            return False
        with contextlib.suppress(OSError):
            (self.path / entry).rename(self.path / f"{_TRASH}{os.urandom(8).hex()}")
        locks.release(entry)
        return not (self.path / entry).exists()

    def _reservation(self, entry: str) -> int:
        try:
            return int((self.path / entry / _RESERVED).read_bytes())
        except (OSError, ValueError):
            return 0


def room_for(sizes: Iterable[int]) -> int:
    """What an entry with pieces of these sizes counts against the limit."""
    return ENTRY_BYTES + sum(map(_cost, sizes))


def _cost(size: int) -> int:
    return -(-(size + TRAILER_BYTES) // _BLOCK) * _BLOCK


def _delete(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _names(entry: Path) -> list[str]:
    try:
        return os.listdir(entry)
    except OSError:
        return []


def _bytes_in(entry: Path) -> int:
    """Pieces count by their names, since there may be hundreds of thousands."""
    total = ENTRY_BYTES
    for name in _names(entry):
        with contextlib.suppress(OSError):
            if name != _RESERVED:
                total += _cost(size_in(name) or (entry / name).lstat().st_size)
    return total
