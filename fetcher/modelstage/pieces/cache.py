"""The node cache: pieces that outlive the pod, under a size limit. docs/node-cache.md describes it.

It is a folder of entries, such as the pieces of one shard. A process holds the entries that it uses, and
reserves room for them before it writes. Room is made by evicting the entries that nobody holds. Entries share
a piece that is named by its content through hard links, so evicting one takes nothing from another.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from modelstage.pieces.folder import TRAILER_BYTES, PieceFolder, State
from modelstage.pieces.layout import Piece, size_in
from modelstage.pieces.room import LOCK_SECONDS, TRASH, EntryLocks, cost_of, make_room, room_for
from modelstage.status.logs import log
from modelstage.system.files import (
    make_private_folder,
    make_shared_folder,
)
from modelstage.system.resources import is_memory_backed, memory_headroom, writes_are_piling_up
from modelstage.system.tasks import in_background

_FOLDER = "format-1"
_LOCKS = "locks"
_DELETE_SECONDS = 1.0
_PACE_SECONDS = 0.05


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
        lacking: dict[str, list[Piece]] = {}
        for piece in pieces:
            if piece.checks and self.look(piece) is State.MISSING:
                lacking.setdefault(piece.cached_name, []).append(piece)
        for entry in _names(self.path) if lacking else ():
            for name in lacking.keys() & _names(self.path / entry):
                if _is_whole(theirs := self.path / entry / name, lacking[name][0]):
                    for piece in lacking.pop(name):
                        self._link(theirs, piece)

    def is_sound(self, piece: Piece) -> bool:
        try:
            self.read(piece)
        except OSError:
            return False
        return True

    def admit(self, shards: list[list[Piece]]) -> None:
        """Hold these, each with all of its pieces, and reserve room for as many of the first as fit."""
        entries = {pieces[0].identity: pieces for pieces in shards if pieces}
        self.hold(list(entries))
        self.share(piece for pieces in shards for piece in pieces)
        missing = {e: {p.cached_name: p.size for p in each if not self.has(p)} for e, each in entries.items()}
        # An entry may also hold pieces of another cut, from a load that did not use the digest list.
        whole = {e: room_for((_sizes_in(self.path / e) | missing[e]).values()) for e in entries}
        granted = self.reserve(whole) if any(missing.values()) else whole
        for entry, sizes in missing.items():
            costs = list(map(cost_of, sizes.values()))
            left = granted.get(entry, 0) - whole[entry] + sum(costs)
            totals = zip(sizes, itertools.accumulate(costs), strict=True)
            left_out = {name for name, total in totals if total > left}
            # Those that it has are admitted too, so that a damaged one may be written again.
            self._admitted.update(p.name for p in entries[entry] if p.cached_name not in left_out)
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
                granted = make_room(self.path, self._locks, self._held, self._size, wanted, whole)
            if trash := list(self.path.glob(f"{TRASH}*")):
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

    def _link(self, theirs: Path, piece: Piece) -> None:
        try:
            make_shared_folder(self.path / piece.identity)
            os.link(theirs, self.path_of(piece), follow_symlinks=False)
        except (FileExistsError, FileNotFoundError):  # Another process has linked it, or evicted it.
            pass
        except OSError:
            if theirs.parent.name not in self._held:
                self.hold([theirs.parent.name])
            self._unlinked[piece.cached_name] = theirs

    def _has_by_place(self, piece: Piece) -> bool:
        return bool(piece.by_place) and all(map(self.has, piece.by_place))


def _delete(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _names(entry: Path) -> list[str]:
    try:
        return os.listdir(entry)
    except OSError:
        return []


def _sizes_in(entry: Path) -> dict[str, int]:
    return {name: size for name in _names(entry) if (size := size_in(name))}


def _is_whole(path: Path, piece: Piece) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(found.st_mode) and found.st_size == piece.size + TRAILER_BYTES
