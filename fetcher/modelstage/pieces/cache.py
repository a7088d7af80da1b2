"""The node cache: pieces that outlive the pod, under a size limit. docs/node-cache.md describes it.

It is a folder of entries, such as the pieces of one shard. A process holds the entries that it uses, and
reserves room for them before it writes. Room is made by evicting the entries that nobody holds. Entries share
a piece that is named by its content through hard links, so evicting one takes nothing from another.
"""

import concurrent.futures
import contextlib
import fcntl
import functools
import itertools
import os
import shutil
import stat
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from modelstage.pieces.folder import TRAILER_BYTES, PieceFolder, State
from modelstage.pieces.layout import BY_CONTENT, Piece, size_in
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
_FOLDER = "format-1"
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
        self, root: Path, size: int | None, claim_seconds: float, *, keep_free: int | None = None
    ) -> None:
        """A cache in memory leaves this process `keep_free`: by default, half of what it has now."""
        super().__init__(root / _FOLDER, claim_seconds)
        self._size = size
        self._keep_free = memory_headroom() // 2 if keep_free is None else keep_free
        self.is_in_memory = is_memory_backed(root)
        self._held: set[str] = set()
        self._admitted: set[str] = set()
        self._unlinked: dict[str, Path] = {}  # Pieces of other entries to which no link could be made.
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
        name = piece.cached_name
        return self._unlinked.get(name) or self.path / piece.identity / name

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
        return _is_whole(self.path_of(piece), piece) or self._has_by_place(piece)

    def look(self, piece: Piece) -> State:
        return State.WHOLE if self._has_by_place(piece) else super().look(piece)

    def read_into(self, piece: Piece, buffer: memoryview, *, check: bool = True) -> None:
        if not self._has_by_place(piece):
            return super().read_into(piece, buffer, check=check)
        if len(piece.by_place) == 1 and piece.by_place[0].size == piece.size:
            return super().read_into(piece.by_place[0], buffer, check=check)
        start = piece.offset - piece.by_place[0].offset
        buffer[:] = memoryview(b"".join(map(self.read, piece.by_place)))[start : start + piece.size]
        return None

    def read(self, piece: Piece) -> bytes:
        """Raises OSError unless it is whole and sound. One that is damaged is discarded."""
        data = bytearray(piece.size)
        try:
            self.read_into(piece, memoryview(data))
        except OSError as error:
            if self.has(piece):
                log.warning("node_cache_damaged", folder=self.path.parent, cause=str(error))
                self.discard(piece)
            raise
        return data  # type: ignore[return-value]  # To make bytes of it would copy it.

    def discard(self, piece: Piece) -> None:
        for each in (piece, *piece.by_place):
            super().discard(each)
        self._unlinked.pop(piece.cached_name, None)

    def share(self, pieces: Iterable[Piece]) -> None:
        """Take those that their entries lack from any other entry with the same content."""
        lacking = [piece for piece in pieces if piece.checks and not self.has(piece)]
        entries = _names(self.path) if lacking else []
        holders = {name: e for e in entries for name in _names(self.path / e) if name.startswith(BY_CONTENT)}
        for piece in lacking:
            name = piece.cached_name
            if name in holders and _is_whole(theirs := self.path / holders[name] / name, piece):
                try:
                    make_shared_folder(self.path / piece.identity)
                    os.link(theirs, self.path_of(piece), follow_symlinks=False)
                except FileExistsError:
                    pass
                except OSError:
                    self._unlinked[name] = theirs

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
        self.share(piece for pieces in shards for piece in pieces)
        missing = {e: [p for p in each if not self.has(p)] for e, each in zip(entries, shards, strict=True)}
        # A piece that turns out to be damaged may be written again.
        self._admitted |= {p.name for each in shards for p in each} - {
            p.name for each in missing.values() for p in each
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

    def _has_by_place(self, piece: Piece) -> bool:
        return bool(piece.by_place) and all(map(self.has, piece.by_place))

    def _reserve(self, locks: EntryLocks, wanted: Mapping[str, int], whole: bool) -> dict[str, int]:
        if all(locks.is_held_by_another(e) and self._reservation(e) >= size for e, size in wanted.items()):
            return dict(wanted)  # Only the first of a model's readers has to count the whole cache.
        entries = _entries_by_last_use(self.path)
        theirs = {name for name in entries if locks.is_held_by_another(name)}
        in_use = theirs | self._held
        unused = [name for name in entries if name not in in_use and not name.startswith(_TRASH)]
        # A piece that entries share counts for the one that would be evicted last.
        used, shared, seen = {}, {}, set[int]()
        for name in [*sorted(in_use & {*entries}), *reversed(unused)]:
            used[name], shared[name] = _bytes_in(self.path / name, seen)
        freed = sum(_bytes_in(self.path / name, seen)[0] for name in entries if name.startswith(_TRASH))
        charged = {
            name: shared[name] + size
            if name not in theirs and name not in self._held - wanted.keys()
            else max(shared[name] + size, self._reservation(name))
            for name, size in used.items()
        }
        volume = shutil.disk_usage(self.path)
        limit = sum(used.values()) + freed + volume.free
        limit = min(limit, self._size) if self._size is not None else limit - int(volume.total * _FREE_SHARE)
        room = limit - sum(charged.values()) + sum(shared.values())
        growth = sum(max(0, size - charged.get(entry, 0)) for entry, size in wanted.items())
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


def _is_whole(path: Path, piece: Piece) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(found.st_mode) and found.st_size == piece.size + TRAILER_BYTES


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
    own, shared = ENTRY_BYTES, 0
    with contextlib.suppress(OSError):
        for file in list(os.scandir(entry)):
            with contextlib.suppress(OSError):
                cost = 0 if file.name == _RESERVED else _cost(size_in(file.name) or file.stat().st_size)
                if file.inode() in seen:
                    shared += cost
                else:
                    own += cost
                    seen.add(file.inode())
    return own, shared
