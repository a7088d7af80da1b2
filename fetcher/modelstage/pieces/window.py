"""The window: a bounded folder of pieces in memory, where each stays until every local rank has passed it.

Each stream keeps a file in its `readers` folder, with its pieces in order and how many of them it has passed.
It holds a lock on that file, so its death shows. Nobody ever waits for another's file.
"""

import contextlib
import fcntl
import functools
import os
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from pathlib import Path

import msgspec

from modelstage.pieces.folder import PieceFolder, Writer, footprint, is_locked
from modelstage.pieces.layout import size_in
from modelstage.system.files import is_writable, make_private_folder, make_shared_folder, try_to_remove
from modelstage.system.resources import is_memory_backed, machine_available, memory_headroom
from modelstage.system.sizes import GIB, MIB

LATE_SECONDS = 60.0
"""After this, a rank that has not begun is not coming."""
_FOLDER = "readers"
_SUFFIX = ".reader"
_POSITION_BYTES = 8
_LIVENESS_SECONDS = 0.25
_MAX_LIST_BYTES = 1 << 28
_OWN_NEEDS = 96 * MIB  # Bodies in flight, and room for the allocator.
_VOLUME_SLACK = 16 * MIB  # Progress records may share the volume, and passing its limit evicts the pod.
_LARGEST_FOR_RANKS = 8 * GIB  # Well over half a second at 100 Gbit/s.
LOW_MEMORY = 32 * MIB
"""With less headroom than this, pieces are given back."""
_MEMORY = Path("/dev/shm")


class Window(PieceFolder):
    """A claim counts with its piece's full size, so those who list it after claiming never overfill it."""

    @classmethod
    def at(cls, path: Path, patience: float) -> "Window":
        make_private_folder(path)
        return cls(path, patience)

    @classmethod
    def for_ranks(cls, wanted: Path | None, patience: float) -> "Window":
        """In the pod's folder if that is in memory and ours to write, else in /dev/shm. Raises OSError."""
        with contextlib.suppress(OSError):
            window = wanted and is_memory_backed(wanted) and cls.at(wanted, patience)
            if window and is_writable(window.path):
                return window
        path = _MEMORY / f"modelstage-window-{os.getuid()}"
        path.mkdir(mode=0o700, exist_ok=True)
        if path.is_symlink() or path.lstat().st_uid != os.getuid():
            raise OSError(f"{path} belongs to another user")
        return cls(path, patience)

    def contents(self) -> dict[str, int]:
        """The footprint of each piece and claim, by name."""
        try:
            return {name: size for name in os.listdir(self.path) if (size := _footprint_of(name))}
        except OSError:
            return {}

    def is_begun(self, name: str) -> bool:
        """A claim without bytes may be taken back."""
        try:
            return (self.path / name).lstat().st_size > 0
        except OSError:
            return False

    def held_bytes(self) -> int:
        """What its files take now. A claim takes nothing until it is written."""
        total = 0
        for name in self.contents():
            with contextlib.suppress(OSError):
                total += (self.path / name).lstat().st_size
        return total

    def volume_room(self) -> int:
        """What it could hold. vLLM's processes need /dev/shm too, so half of that is left to them."""
        held, volume = self.held_bytes(), shutil.disk_usage(self.path)
        room = min(volume.total, held + volume.free)
        with contextlib.suppress(OSError):
            if self.path.stat().st_dev == _MEMORY.stat().st_dev:
                return room // 2
        return room

    def remove(self, name: str) -> None:
        try_to_remove(self.path / name)

    def remove_what_ranks_wrote(self) -> None:
        """The streamer cannot pin a version, so only the end of its own load vouches for what a rank read."""
        for name in self.contents():
            with contextlib.suppress(OSError), (self.path / name).open("rb", buffering=0) as file:
                file.seek(-1, os.SEEK_END)
                if file.read(1) == Writer.RANK.value:
                    self.remove(name)


@functools.lru_cache(1 << 16)  # The same names are listed many times a second.
def _footprint_of(name: str) -> int:
    return footprint(size) if (size := size_in(name)) else 0


def size_for_head_start(folder: Path, asked: int | None, *, reserved: int | None) -> int:
    """What was asked for, or by default what is comfortable, but never what is not there.

    `reserved` is what vLLM will take from the writer's cgroup. None means that it has its own.
    """
    memory = memory_headroom() - _OWN_NEEDS - (reserved or 0)
    volume = shutil.disk_usage(folder).free - _VOLUME_SLACK
    if asked is not None:
        return max(0, min(asked, memory, volume))
    if reserved is not None:
        memory, volume = memory // 2, volume // 2  # vLLM's own use of both is an estimate.
    # Where no limit is set, the headroom is the node's, which other pods count on too.
    return max(0, min(memory * 9 // 10, volume, machine_available() // 2))


def size_for_ranks(window: Window, asked: int | None) -> int:
    """What they write counts against vLLM's cgroup, which also has to hold their own buffers."""
    memory, volume = memory_headroom() + window.held_bytes(), window.volume_room()
    volume -= min(_VOLUME_SLACK, volume // 8)
    if asked:
        return min(asked, volume, memory // 2)
    return min(_LARGEST_FOR_RANKS, volume, memory_headroom() // 4)


@dataclass
class _Other:
    """Another stream. `order` is empty once it has ended."""

    order: dict[str, int]
    position: int = 0
    is_left_behind: bool = False
    """Nothing is kept for it. What it fetches for itself and its like is still not ours to free."""

    def needs(self, name: str) -> bool:
        return self.order.get(name, -1) >= self.position


class Readers:
    """One stream's view of the others. `load` names what the `expected` local ranks do together.

    Until all of them have come, every piece counts as needed.
    """

    def __init__(self, window: Window, load: str, rank: str, expected: int, names: list[str]) -> None:
        self._window = window
        self._load = load
        self._expected = expected
        self._came = {rank}
        self._has_given_up = False
        self._in_reach: set[str] = set()  # Pieces that were there while this stream needed them.
        self._others: dict[str, _Other] = {}
        self._looked_at = 0.0
        self._ours = _Other({name: number for number, name in enumerate(names)})
        self._list = zlib.compress(msgspec.msgpack.encode(names), 1)
        self._folder = window.path / _FOLDER
        make_shared_folder(self._folder)
        if any(path.name.startswith(f"{load}.{rank}.") for path in _ended(window)):
            forget_ended_streams(window)  # This rank has been here before, so they are of an earlier run.
        self._path = self._folder / f"{load}.{rank}.{secrets.token_hex(4)}{_SUFFIX}"
        unfinished = self._path.with_suffix(".new")
        self._file = unfinished.open("xb", buffering=0)
        try:
            os.fchmod(self._file.fileno(), 0o640)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(bytes(_POSITION_BYTES) + self._list)
            unfinished.rename(self._path)
        except OSError:
            self._file.close()
            unfinished.unlink(missing_ok=True)
            raise

    @property
    def late(self) -> int:
        """How many ranks are still to come."""
        return 0 if self._has_given_up else max(0, self._expected - len(self._came))

    def advance(self, position: int) -> None:
        """This stream needs none of its pieces before this one any more."""
        self._ours.position = position
        with contextlib.suppress(OSError):
            os.pwrite(self._file.fileno(), position.to_bytes(_POSITION_BYTES), 0)

    def refresh(self) -> None:
        """List the window first, or a newcomer's claims would seem to be needed by nobody."""
        if check_locks := time.monotonic() - self._looked_at > _LIVENESS_SECONDS:
            self._looked_at = time.monotonic()
        found = {path.name for path in _files(self._window)} - {self._path.name}
        for file in found - self._others.keys():
            self._others[file] = self._meet(file)
            self._others[file].is_left_behind = self._has_given_up
        self._others = {file: self._others[file] for file in found}
        for file, other in self._others.items():
            if other.order:
                position = _read(self._folder / file, _POSITION_BYTES)
                other.position = int.from_bytes(position)
                if not position or (check_locks and not is_locked(self._folder / file)):
                    other.order = {}

    def others_needing(self, name: str) -> int:
        return self.late + sum(other.needs(name) for other in self._in_step())

    def others_with(self, name: str) -> int:
        """Like `others_needing`, but with those that have passed it."""
        return self.late + sum(name in other.order for other in self._in_step())

    def unneeded(self, names: Set[str]) -> list[str]:
        """Those of the window's pieces that are this stream's to free, and that no other needs."""
        passed = self.passed(names)
        self._in_reach = (self._in_reach & names) | (names - set(passed))
        return [name for name in passed if not self._is_kept(name)]

    def passed(self, names: Iterable[str]) -> list[str]:
        """Those that this stream does not need, oldest first."""
        order, position = self._ours.order, self._ours.position
        return sorted(
            (name for name in names if order.get(name, -1) < position), key=lambda n: order.get(n, -1)
        )

    def leave_behind(self, name: str) -> int:
        """Keep nothing more for the ranks that still need this piece. Returns how many of them have come."""
        self._has_given_up |= bool(self.late)
        self._in_reach.update(self._window.contents())
        left = [other for other in self._in_step() if other.needs(name)]
        for other in left:
            other.is_left_behind = True
        return len(left)

    def close(self) -> None:
        """Free what nobody needs. What is kept for a late rank is freed later, if that never comes."""
        self.advance(len(self._ours.order))
        self._file.close()
        self._tidy()
        if self.late:
            timer = threading.Timer(LATE_SECONDS, self._tidy, kwargs={"finally_": True})
            timer.name, timer.daemon = "modelstage-window", True
            timer.start()

    def _tidy(self, *, finally_: bool = False) -> None:
        self._looked_at = 0.0
        with contextlib.suppress(OSError):
            names = self._window.contents()
            self.refresh()
            if finally_ or not self._path.exists():  # The last rank has removed our file.
                self._has_given_up = True
            for name in self.unneeded(names.keys()):
                self._window.remove(name)
            # A rank that is still to come learns from these files that it has nobody to wait for.
            if len(self._came) >= self._expected and not has_readers(self._window):
                try_to_remove(*_ended(self._window))

    def _in_step(self) -> list[_Other]:
        return [other for other in self._others.values() if not other.is_left_behind]

    def _is_kept(self, name: str) -> bool:
        if self.others_needing(name):
            return True
        if name in self._in_reach:
            return False
        # Another load may be keeping it for its late ranks, of which this process can be one.
        is_ours = name in self._ours.order
        return any(other.needs(name) if is_ours else name in other.order for other in self._others.values())

    def _meet(self, file: str) -> _Other:
        load, rank, *_ = file.split(".")
        if load == self._load:
            self._came.add(rank)
        packed = _read(self._folder / file, -1)[_POSITION_BYTES:]
        if not is_locked(self._folder / file):
            return _Other({})
        if packed == self._list:
            return _Other(self._ours.order)
        try:
            names = msgspec.msgpack.decode(
                zlib.decompressobj().decompress(packed, _MAX_LIST_BYTES), type=list[str]
            )
        except (ValueError, zlib.error):
            return _Other({})
        return _Other({name: number for number, name in enumerate(names)})


def has_readers(window: Window) -> bool:
    return any(map(is_locked, _files(window)))


def forget_ended_streams(window: Window) -> None:
    if ended := _ended(window):
        if not has_readers(window):
            window.remove_what_ranks_wrote()
        try_to_remove(*ended)


def _files(window: Window) -> list[Path]:
    try:
        return [path for path in (window.path / _FOLDER).iterdir() if path.suffix == _SUFFIX]
    except OSError:
        return []


def _ended(window: Window) -> list[Path]:
    return [path for path in _files(window) if not is_locked(path)]


def _read(path: Path, count: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(count)
    except OSError:
        return b""
