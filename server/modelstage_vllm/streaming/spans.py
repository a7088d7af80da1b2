"""Groups neighbouring tensors, so that a small one costs no request, file or thread hand-over of its own."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from modelstage.model.headers import Tensor
from modelstage.model.listing import StoredObject
from modelstage.pieces.layout import Piece
from modelstage.staged import ShardRead
from modelstage.status.records import Origin


@dataclass(frozen=True, slots=True)
class Span:
    """Tensors that follow each other in a shard without a gap. It is what the stream reads and resumes by."""

    stored: StoredObject
    offset: int
    size: int
    tensors: list[Tensor]
    origins: Mapping[Origin, int] | None = None
    """Where its bytes came from, if not all from the store."""


def filler(offset: int, size: int) -> Tensor:
    """Bytes that are read only because a check covers them. No tensor has this empty dtype."""
    return Tensor("", "", (), offset, size)


def spans_of(
    reads: list[ShardRead], limit: int, pieces: Mapping[StoredObject, list[Piece]] | None = None
) -> Iterator[Span]:
    """In file order. Only a span of one tensor is larger than the limit, or has bytes of several `pieces`."""
    for read in reads:
        stored, tensors = read.shard.stored, read.tensors
        edges = [piece.offset for piece in pieces[stored]] if pieces else []
        if edges:
            tensors = [part for t in tensors for part in ((t,) if t.dtype else _cut_filler(t, edges))]
        starts_piece = set(edges)
        first = start = end = 0
        for number, (_, _, _, offset, size) in enumerate(tensors):
            if offset != end or offset + size - start > limit or offset in starts_piece:
                if number > first:
                    yield Span(stored, start, end - start, tensors[first:number])
                first, start = number, offset
            end = offset + size
        if tensors:
            yield Span(stored, start, end - start, tensors[first:])


def _cut_filler(whole: Tensor, edges: list[int]) -> Iterator[Tensor]:
    end = whole.offset + whole.size
    within = edges[bisect.bisect_right(edges, whole.offset) : bisect.bisect_left(edges, end)]
    return (filler(a, b - a) for a, b in itertools.pairwise([whole.offset, *within, end]))
