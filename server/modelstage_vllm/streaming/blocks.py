"""A stream's spans, arranged by the pieces that hold them, and the memory in which those are mapped."""

import bisect
import contextlib
import ctypes
import enum
import errno
import mmap
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelstage.model.listing import StoredObject
from modelstage.pieces.folder import PieceFolder
from modelstage.pieces.layout import Piece
from modelstage.status.records import Origin
from modelstage_vllm.streaming.spans import Span

_MAP_FIXED = 0x10
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE and MREMAP_FIXED.
_MADV_POPULATE_READ = 22
_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long]
_libc.mremap.argtypes = [_ADDRESS, _SIZE, _SIZE, _INT, _ADDRESS]
_libc.madvise.argtypes = [_ADDRESS, _SIZE, _INT]
_libc.mmap.restype = _libc.mremap.restype = _ADDRESS
_FAILED = _ADDRESS(-1).value


class Memory:
    """Pieces lie side by side in it without being copied, so the ranks of a node share their pages.

    A write stays in this process, and the bytes outlive the files. It is freed with its views.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Fresh memory fills several times as fast in huge pages.
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def view(self, at: int = 0, size: int | None = None) -> memoryview:
        return memoryview(self._map)[at : None if size is None else at + size]

    def map_file(self, at: int, size: int, descriptor: int) -> None:
        """Put the start of a file here. Python's mmap cannot choose an address."""
        _checked(_libc.mmap(self.address + at, size, _ACCESS, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0))

    def read_in(self, at: int, size: int) -> None:
        """A disk's failure raises OSError here. Before Linux 5.14, it is a fatal signal at the touch."""
        if _libc.madvise(self.address + at, size, _MADV_POPULATE_READ) and ctypes.get_errno() != errno.EINVAL:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def unmap_file(self, at: int, size: int) -> None:
        _checked(_libc.mmap(self.address + at, size, _ACCESS, _own(_MAP_FIXED), -1, 0))

    def detach(self) -> None:
        """Let go of the files. The same bytes stay at the same address, so its tensors do not notice."""
        copy = _checked(_libc.mmap(None, self._size, _ACCESS, _own(), -1, 0))
        _libc.madvise(copy, self._size, mmap.MADV_HUGEPAGE)
        ctypes.memmove(copy, self.address, self._size)
        _checked(_libc.mremap(copy, self._size, self._size, _MOVE_TO_ADDRESS, self.address))


def _own(flags: int = 0) -> int:
    return flags | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


def _checked(address: int) -> int:
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class Step(enum.Enum):
    """How far a need has come."""

    OPEN = enum.auto()
    AWAITED = enum.auto()
    """A folder has the piece, or a claim on it."""
    FETCHING = enum.auto()
    PLACING = enum.auto()
    PLACED = enum.auto()


@dataclass(slots=True, eq=False)
class Need:
    """A piece that this stream needs. `before` is the bytes of those that it needs earlier."""

    piece: Piece
    block: int
    number: int
    before: int
    ranges: list[tuple[int, int]] = field(default_factory=list)
    """The offset and size of each part that is wanted."""
    step: Step = Step.OPEN
    folder: PieceFolder | None = None
    origin: Origin | None = None
    failures: int = 0
    alone: bool = False
    """The folders have let it down, so it is read into the stream's own memory."""
    released: bool = False
    """Nothing of this stream rests on the piece's file any more."""


@dataclass(slots=True, eq=False)
class Block:
    """What becomes ready at once, in one stretch of memory: a piece, or all those of one large tensor."""

    needs: list[Need]
    spans: list[Span]
    memory: Memory | None = None
    is_own: bool = False
    """Some of its memory holds bytes of this process, and not pages of the pieces."""

    @property
    def offset(self) -> int:
        return self.needs[0].piece.offset

    @property
    def size(self) -> int:
        return self.needs[-1].piece.end - self.offset

    @property
    def before(self) -> int:
        return self.needs[0].before

    def origins_of(self, span: Span) -> Counter[Origin]:
        found = Counter[Origin]()
        for need in self.needs:
            found[need.origin or Origin.STORE] += _overlap(span, need.piece)[1]
        return found


def blocks_of(spans: list[Span], pieces: Mapping[StoredObject, list[Piece]]) -> list[Block]:
    """None of the spans is empty, and each lies within one piece or is one tensor."""
    blocks: list[Block] = []
    number = before = 0
    for span in spans:
        all_pieces = pieces[span.stored]
        first = bisect.bisect_right(all_pieces, span.offset, key=lambda piece: piece.end)
        last = bisect.bisect_left(all_pieces, span.offset + span.size, first, key=lambda piece: piece.offset)
        if not blocks or blocks[-1].needs[-1].piece is not all_pieces[first]:
            blocks.append(Block([], []))
            for piece in all_pieces[first:last]:
                blocks[-1].needs.append(Need(piece, len(blocks) - 1, number, before))
                number, before = number + 1, before + piece.size
        blocks[-1].spans.append(span)
        for need in blocks[-1].needs:
            need.ranges.append(_overlap(span, need.piece))
    return blocks


def _overlap(span: Span, piece: Piece) -> tuple[int, int]:
    start = max(span.offset, piece.offset)
    return start, min(span.offset + span.size, piece.end) - start
