"""Groups neighbouring tensors, so that a small one costs no request, file or thread hand-over of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from modelstage.model.headers import Tensor
from modelstage.model.listing import StoredObject
from modelstage.staged import ShardRead


@dataclass(frozen=True, slots=True)
class Span:
    """Tensors that follow each other in a shard without a gap. It is what the stream reads and resumes by."""

    stored: StoredObject
    offset: int
    size: int
    tensors: list[Tensor]
    buffered: int = 0
    """How many bytes at its start are in head start's buffer."""


def filler(offset: int, size: int) -> Tensor:
    """Bytes that are read only because a check covers them. No tensor has this empty dtype."""
    return Tensor("", "", (), offset, size)


def spans_of(reads: list[ShardRead], limit: int) -> Iterator[Span]:
    """In file order. Only a span of one tensor is larger than the limit."""
    for read in reads:
        stored, tensors = read.shard.stored, read.tensors
        first = start = end = 0
        for number, (_, _, _, offset, size) in enumerate(tensors):
            if offset != end or offset + size - start > limit:
                if number > first:
                    yield Span(stored, start, end - start, tensors[first:number])
                first, start = number, offset
            end = offset + size
        if tensors:
            yield Span(stored, start, end - start, tensors[first:])
