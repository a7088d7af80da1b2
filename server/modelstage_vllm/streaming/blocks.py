"""A stream's spans, arranged by the pieces that hold them."""

import bisect
import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelstage.model.listing import StoredObject
from modelstage.pieces.folder import PieceFolder
from modelstage.pieces.layout import Piece
from modelstage.status.records import Origin
from modelstage_vllm.streaming.mapping import Memory
from modelstage_vllm.streaming.spans import Span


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
