"""A folder of immutable, checksummed pieces, which any number of processes fill and read at once.

Whoever creates a piece's file has claimed it, and the others wait. The piece is whole once its trailer is
there. A claim lapses when its process dies or stops touching the file, so nobody waits for a lock.
"""

import contextlib
import enum
import fcntl
import mmap
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from modelstage.integrity.checks import CRCS
from modelstage.pieces.layout import Piece
from modelstage.system.files import try_to_remove

_CRC = CRCS["crc64nvme"]
TRAILER_BYTES = _CRC.size + 1
_UNLOCKED_SECONDS = 0.5  # A new claim takes its lock a moment after it has made its file.
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Writer(bytes, enum.Enum):
    """The last byte of a piece."""

    PREFETCHER = b"p"
    RANK = b"r"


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
        self._crc = _seed(piece)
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

    def seal(self, writer: Writer) -> None:
        self._file.write(self._crc.to_bytes(_CRC.size) + writer.value)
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


class PieceFile:
    """A whole piece, open for reading. Its bytes are the first `piece.size` of the file."""

    def __init__(self, descriptor: int, piece: Piece) -> None:
        self.descriptor = descriptor
        self._piece = piece
        self._trailer = os.pread(descriptor, TRAILER_BYTES + 1, piece.size)
        if len(self._trailer) != TRAILER_BYTES:
            raise OSError(f"{piece.name} has the wrong length")

    @property
    def is_prefetched(self) -> bool:
        return self._trailer.endswith(Writer.PREFETCHER.value)

    def check(self, data: bytes | memoryview) -> None:
        """Raises OSError unless these are the bytes that were written."""
        if _CRC.of(data, _seed(self._piece)).to_bytes(_CRC.size) != self._trailer[: _CRC.size]:
            raise OSError(f"{self._piece.name} does not match its checksum")


class PieceFolder:
    """`patience` is how long a claim holds while its file is not touched."""

    def __init__(self, path: Path, patience: float) -> None:
        self.path = path
        self.patience = patience

    def path_of(self, piece: Piece) -> Path:
        return self.path / piece.name

    def look(self, piece: Piece) -> State:
        """This also clears away a claim that has lapsed."""
        path = self.path_of(piece)
        try:
            found = path.lstat()
        except OSError:
            return State.MISSING
        if stat.S_ISREG(found.st_mode):
            if found.st_size == piece.size + TRAILER_BYTES:
                return State.WHOLE
            age = abs(time.time() - found.st_mtime)
            if age < _UNLOCKED_SECONDS or (age < self.patience and is_locked(path)):
                return State.CLAIMED
        with contextlib.suppress(OSError):
            if path.lstat() != found:  # It was sealed just now.
                return State.CLAIMED
            path.unlink()
        return State.MISSING

    def claim(self, piece: Piece) -> Claim | None:
        """None if it has a file already. Raises OSError if the folder cannot be written."""
        try:
            return Claim(self.path_of(piece), piece, self.path.stat().st_mode & 0o640)
        except FileExistsError:
            return None

    @contextlib.contextmanager
    def open(self, piece: Piece) -> Iterator[PieceFile]:
        """Raises OSError if it is not whole."""
        descriptor = os.open(self.path_of(piece), _OPEN)
        try:
            yield PieceFile(descriptor, piece)
        finally:
            os.close(descriptor)

    def discard(self, piece: Piece) -> None:
        """Whoever has it open or mapped keeps its bytes."""
        try_to_remove(self.path_of(piece))


def footprint(size: int) -> int:
    """What a piece of this size takes of its volume."""
    return -(-(size + TRAILER_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE


def is_locked(path: Path) -> bool:
    """Whether the process that made this file is alive, and has it open. True if there is no telling."""
    try:
        with open(os.open(path, _OPEN), "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _seed(piece: Piece) -> int:
    """So that a piece under another's name fails its check."""
    return _CRC.of(piece.name.encode())
