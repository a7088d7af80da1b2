"""Plans a stream: the spans in which it reads, and what their bytes must hash to by the best evidence.

Neighbouring tensors form a span, so that a small one costs no request, file or thread hand-over of its own.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from modelstage.integrity.checks import Check
from modelstage.integrity.evidence import no_evidence
from modelstage.model.headers import Tensor
from modelstage.model.listing import StoredObject
from modelstage.pieces.layout import Piece
from modelstage.proof import Proof
from modelstage.staged import ShardRead
from modelstage.status.records import Origin
from modelstage.stores.interface import Store
from modelstage.system.tasks import gather_or_cancel

_FILLED_SHARE = 1 / 32
"""How much more than it wants a stream reads, to keep shards verified where nothing demands it."""


@dataclass(frozen=True, slots=True)
class Span:
    """Tensors that follow each other in a shard without a gap. It is what the stream reads and resumes by."""

    stored: StoredObject
    offset: int
    size: int
    tensors: list[Tensor]
    origins: Mapping[Origin, int] | None = None
    """Where its bytes came from, if not all from the store."""


def _filler(offset: int, size: int) -> Tensor:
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
    return (_filler(a, b - a) for a, b in itertools.pairwise([whole.offset, *within, end]))


@dataclass(frozen=True)
class Expectation:
    """What one shard's bytes must hash to. The header and the stream cover each check entirely."""

    path: str
    header: bytes
    checks: list[Check]
    method: str


Expectations = dict[StoredObject, Expectation]


async def store_checks(store: Store, proof: Proof, reads: list[ShardRead]) -> dict[StoredObject, Check]:
    """The store is not asked where there is better evidence."""
    if proof.evidence.method:
        return {}
    shards = [read.shard.stored for read in reads if read.tensors]
    found = await gather_or_cancel(map(store.checksum, shards))
    crcs = {stored: each.crc for stored, each in zip(shards, found, strict=True) if each.crc}
    if proof.evidence.demands and (lacking := [stored.key for stored in shards if stored not in crcs]):
        raise no_evidence(lacking)
    return crcs


def expect(
    proof: Proof, reads: list[ShardRead], crcs: dict[StoredObject, Check], limit: int
) -> tuple[list[ShardRead], Expectations]:
    """The reads come back with fillers for the other bytes that their checks need, of up to `limit` each."""
    evidence, manifest = proof.evidence, proof.staged.manifest
    paths = {shard.key: path for path, shard in manifest.shards.items()}
    planned = []
    for read in reads:
        stored, path, tensors = read.shard.stored, paths[read.shard.key], read.tensors
        checks = [crcs[stored]] if stored in crcs else []
        checks += evidence.part_checks(path, stored.size)
        header = proof.staged.content(path) if checks else b""
        # Even where no tensor is wanted, only a signature's check shows that the header is right to say so.
        checks = _touched(checks, len(header) if evidence.method else 0, tensors)
        planned.append((read, path, header, checks, _gaps(checks, len(header), tensors)))
    affordable = _affordable([(read, gaps) for read, *_, gaps in planned])
    widened, expectations = [], {}
    for read, path, header, checks, gaps in planned:
        stored, tensors = read.shard.stored, read.tensors
        if checks and (stored in affordable or evidence.method or evidence.demands):
            expectations[stored] = Expectation(path, header, checks, evidence.method or checks[0].algorithm)
            fillers = [
                _filler(at, min(limit, end - at)) for start, end in gaps for at in range(start, end, limit)
            ]
            tensors = sorted([*tensors, *fillers], key=lambda t: (t.offset, t.size)) if gaps else tensors
        widened.append(ShardRead(read.shard, tensors))
    return widened, expectations


def _affordable(shards: list[tuple[ShardRead, list[tuple[int, int]]]]) -> set[StoredObject]:
    """The shards whose gaps are worth reading. Those that verify the most for each extra byte come first."""
    sizes = [
        (read.shard.stored, sum(t.size for t in read.tensors), sum(end - start for start, end in gaps))
        for read, gaps in shards
    ]
    left, chosen = _FILLED_SHARE * sum(wanted for _, wanted, _ in sizes), set()
    for stored, _, extra in sorted(sizes, key=lambda item: item[2] / max(1, item[1])):
        if extra <= left:
            left -= extra
            chosen.add(stored)
    return chosen


def _touched(checks: list[Check], header_size: int, tensors: Sequence[Tensor]) -> list[Check]:
    found: list[Check] = []
    ranges = iter([(0, header_size), *((t.offset, t.offset + t.size) for t in tensors if t.size)])
    start = end = 0
    for check in checks:
        while end <= check.start:
            if not (following := next(ranges, None)):
                return found
            start, end = following
        if start < check.end:
            found.append(check)
    return found


def _gaps(checks: list[Check], header_size: int, tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The ranges of the checks that neither the header nor a tensor has."""
    gaps, number = [], 0
    at = header_size  # All before it is accounted for.
    for check in checks:
        at = max(at, check.start)
        while number < len(tensors) and tensors[number].offset < check.end:
            tensor = tensors[number]
            if tensor.offset > at:
                gaps.append((at, tensor.offset))
            at, number = max(at, tensor.offset + tensor.size), number + 1
        if at < check.end:
            gaps.append((at, check.end))
            at = check.end
    return gaps
