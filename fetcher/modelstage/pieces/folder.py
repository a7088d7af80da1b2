"""A folder of immutable, checksummed pieces, which any number of processes fill and read at once.

Whoever creates a piece's file has claimed it, and the others wait. The piece is whole once its trailer is
there. A claim lapses when its process dies or stops touching the file, so nobody waits for a lock.
"""

import contextlib
import enum
import fcntl
import mmap
import os
import shutil
import stat
import time
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO

from modelstage.integrity.checks import CRCS
from modelstage.pieces.layout import Piece, size_in
from modelstage.system.files import PRIVATE_FILE, try_to_remove

_CRC = CRCS["crc64nvme"]
_LAST_BYTE = b"p"
TRAILER_BYTES = _CRC.size + len(_LAST_BYTE)
_UNLOCKED_SECONDS = 0.5  # A new claim takes its lock a moment after it has made its file.


class State(enum.Enum):
    """What a folder has of a piece."""

    MISSING = enum.auto()
    CLAIMED = enum.auto()
    WHOLE = enum.auto()


class Claim:
    """A piece that this process is to write. End it with `seal` or `close`, or with both."""

    def __init__(self, path: Path, piece: Piece, mode: int) -> None:
        self.piece = piece
        self._path = path
        self._crc = _seed(path)
        self._file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        with contextlib.suppress(OSError):  # Some volumes have neither modes nor locks.
            os.fchmod(self._file.fileno(), mode)
        with contextlib.suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def write(self, data: bytes | memoryview) -> None:
        """The next of its bytes."""
        self._crc = _CRC.of(data, self._crc)
        self._file.write(data)

    def keep(self) -> None:
        """Call this every second or so, while there is nothing to write."""
        with contextlib.suppress(OSError):
            os.utime(self._file.fileno())

    def seal(self) -> None:
        self._file.write(self._crc.to_bytes(_CRC.size) + _LAST_BYTE)
        self._file.flush()
        self._file.close()

    def close(self) -> None:
        """Unless it is sealed, give the piece up for others to claim."""
        if not self._file.closed:
            with contextlib.suppress(OSError):
                if os.fstat(self._file.fileno()).st_nlink:  # Else the name is another's claim by now.
                    self._path.unlink()
            with contextlib.suppress(OSError):
                self._file.close()


class PieceFolder:
    """A claim lapses once its file has not been touched for `claim_seconds`."""

    def __init__(self, path: Path, claim_seconds: float) -> None:
        self.path = path
        self.claim_seconds = claim_seconds

    def path_of(self, piece: Piece) -> Path:
        return self.path / piece.name

    def look(self, piece: Piece) -> State:
        """This also clears away a claim that has lapsed, and whatever else is in the piece's place."""
        path = self.path_of(piece)
        try:
            found = path.lstat()
        except OSError:
            return State.MISSING
        if stat.S_ISREG(found.st_mode):
            if found.st_size == piece.size + TRAILER_BYTES:
                return State.WHOLE
            age = abs(time.time() - found.st_mtime)
            if age < _UNLOCKED_SECONDS or (age < self.claim_seconds and _is_locked(path)):
                return State.CLAIMED
        with contextlib.suppress(OSError):
            if path.lstat() != found:  # It was sealed just now.
                return State.CLAIMED
            (shutil.rmtree if stat.S_ISDIR(found.st_mode) else os.unlink)(path)
        return State.MISSING

    def claim(self, piece: Piece) -> Claim | None:
        """None if it has a file already. Raises OSError if the folder cannot be written."""
        try:
            # The kernel lets another user link to a file only if that user may write to it.
            return Claim(self.path_of(piece), piece, self.path.stat().st_mode & PRIVATE_FILE)
        except FileExistsError:
            return None

    def read_into(self, piece: Piece, buffer: memoryview, *, check: bool = True) -> None:
        """Raises OSError unless it is whole and, with `check`, has the bytes that were written."""
        path, trailer = self.path_of(piece), bytearray(TRAILER_BYTES + 1)
        with _open(path) as file:
            if os.preadv(file.fileno(), [buffer, trailer], 0) != piece.size + TRAILER_BYTES:
                raise OSError(f"{path.name} has the wrong length")
        if check and _CRC.of(buffer, _seed(path)).to_bytes(_CRC.size) != trailer[: _CRC.size]:
            raise OSError(f"{path.name} does not match its checksum")

    def discard(self, piece: Piece) -> None:
        """Whoever has it open keeps its bytes."""
        try_to_remove(self.path_of(piece))

    def clear(self, kept: Container[str] = ()) -> None:
        """Remove the pieces and claims that lie in the folder itself, but for those of these names."""
        with contextlib.suppress(OSError):
            try_to_remove(*(self.path / n for n in os.listdir(self.path) if size_in(n) and n not in kept))


def footprint(size: int) -> int:
    """What a piece of this size takes of its volume."""
    return -(-(size + TRAILER_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE


def _is_locked(path: Path) -> bool:
    """Whether the process that made this file is alive, and has it open. True if there is no telling."""
    try:
        with _open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _open(path: Path) -> BinaryIO:
    """Whoever can write to the folder must not lead us to another file, or keep us waiting on a pipe."""
    return open(
        path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    )


def _seed(path: Path) -> int:
    """So that a piece under another's name fails its check."""
    return _CRC.of(path.name.encode())
