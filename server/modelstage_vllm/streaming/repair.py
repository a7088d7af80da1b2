"""Reads the bytes of a failed check again, with our own client, and puts them in their place."""

import itertools
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import Check
from modelstage.integrity.evidence import RESTART, Evidence, no_evidence
from modelstage.integrity.tally import IsSame, Tally, tally_for
from modelstage.model.listing import StoredObject
from modelstage.status.logs import log
from modelstage.stores.interface import Store
from modelstage.stores.retry import note_retry
from modelstage.system.tasks import BackgroundLoop, gather_or_cancel
from modelstage_vllm.streaming.expectations import Expectation
from modelstage_vllm.streaming.spans import Span

_READS_AT_ONCE = 8


class Delivery(NamedTuple):
    """With `damage`, the span has been delivered before, with wrong bytes."""

    span: Span
    data: Any
    damage: ModelstageError | None = None


@dataclass(slots=True, eq=False)
class Passing:
    """A span on its way through the verifier. Once it is delivered, it has no `data`."""

    span: Span
    data: Any
    work: list[Future[None]] = field(default_factory=list)

    def wait(self) -> None:
        while self.work:
            self.work.pop().result()

    def take(self) -> Any:
        data, self.data = self.data, None
        return data


@dataclass(slots=True)
class Segment:
    """Bytes that a span and a check have in common, by their offsets in the shard."""

    item: Passing
    start: int
    end: int
    is_same: IsSame = lambda _: False


@dataclass(slots=True, eq=False)
class OpenCheck:
    """A check that is not settled yet. `missing` of its bytes are still to come."""

    stored: StoredObject
    check: Check
    tally: Tally
    missing: int
    segments: list[Segment] = field(default_factory=list)
    latest: Future[None] | None = None


class Repair:
    """It holds one span at a time, whatever the size of the check."""

    def __init__(self, store: Store, loop: BackgroundLoop, evidence: Evidence) -> None:
        self._store = store
        self._loop = loop
        self._evidence = evidence

    def mend(self, state: OpenCheck, expectation: Expectation) -> Generator[Delivery, None, bool]:
        """Raises if the second read fails the check too. False if the check itself turns out to be wrong."""
        stored, check = state.stored, state.check
        damage = self._mismatch(stored, check, expectation)
        note_retry(damage, self._store.progress)
        tally = tally_for(check)
        if header := expectation.header[check.start : check.end]:
            if self._read(stored, [(check.start, check.start + len(header))]) != [header]:
                problem = f"{damage.problem} Its staged header is not the one in the store."
                raise damage.replace(problem, "Recreate the pod, or stage into an empty directory.")
            tally.add(check.start, header)
        in_order = sorted(state.segments, key=lambda segment: segment.start)
        for item, group in itertools.groupby(in_order, key=lambda segment: segment.item):
            segments = list(group)
            fresh = self._read(stored, [(segment.start, segment.end) for segment in segments])
            for segment, data in zip(segments, fresh, strict=True):
                tally.add(segment.start, data)
            if not all(segment.is_same(data) for segment, data in zip(segments, fresh, strict=True)):
                yield from _replace(item, segments, fresh, damage)
        if tally.passed():
            return True
        if (
            check.part_size
            and not self._loop.submit(self._store.has_equal_parts(stored, check.part_size)).result()
        ):
            if self._evidence.demands:
                raise no_evidence([stored.key])
            log.warning("checksum_unusable", key=stored.key, why="its upload had parts of several sizes")
            return False
        raise damage.replace(f"{damage.problem} A second read did not match either.")

    def _read(self, stored: StoredObject, ranges: list[tuple[int, int]]) -> list[bytes]:
        found = []
        for first in range(0, len(ranges), _READS_AT_ONCE):
            reads = [self._store.read(stored, *each) for each in ranges[first : first + _READS_AT_ONCE]]
            found += self._loop.submit(gather_or_cancel(reads)).result()
        return found

    def _mismatch(self, stored: StoredObject, check: Check, expectation: Expectation) -> ModelstageError:
        where, uri = self._store.describe(stored.key), self._store.uri(stored.key)
        return self._evidence.mismatch(where, check, uri=uri, path=expectation.path)


def _replace(
    item: Passing, segments: list[Segment], fresh: list[bytes], damage: ModelstageError
) -> Generator[Delivery, None, None]:
    span, data = item.span, item.data
    if data is None:
        if sum(map(len, fresh)) != span.size:  # The rest is another check's, and is gone.
            raise damage.replace(f"{damage.problem} vLLM had received them already.", RESTART)
        data = torch.empty(span.size, dtype=torch.uint8, device="cpu")
    for segment, part in zip(segments, fresh, strict=True):
        at = segment.start - span.offset
        data[at : at + len(part)] = torch.frombuffer(bytearray(part), dtype=torch.uint8)
    if item.data is None:
        yield Delivery(span, data, damage)
