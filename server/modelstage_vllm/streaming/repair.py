"""Reads the bytes of a failed check again, with our own client, and puts them in their place."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import Check
from modelstage.integrity.evidence import RESTART, Evidence, no_evidence
from modelstage.integrity.tally import IsSame, Tally, tally_for
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Store
from modelstage.stores.retry import note_retry
from modelstage.system.tasks import BackgroundLoop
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
    """It holds one span and a few reads at a time, whatever the size of the check."""

    def __init__(
        self,
        store: Store,
        loop: BackgroundLoop,
        evidence: Evidence,
        on_damage: Callable[[StoredObject, Check], None] | None,
    ) -> None:
        self._on_damage = on_damage
        self._store = store
        self._loop = loop
        self._evidence = evidence

    def mend(self, state: OpenCheck, expectation: Expectation) -> Generator[Delivery, None, bool]:
        """Raises if the second read fails the check too. False if the check itself turns out to be wrong."""
        stored, check = state.stored, state.check
        if not self._loop.submit(self._store.stands_by(stored, check)).result():
            if self._evidence.demands:
                raise no_evidence([stored.key])
            return False
        damage = self._mismatch(stored, check, expectation)
        if self._on_damage:
            self._on_damage(stored, check)
        note_retry(damage, self._store.progress)
        tally, twice = tally_for(check), True
        if header := expectation.header[check.start : check.end]:
            if next(self._read(stored, [(check.start, check.start + len(header))])) != header:
                problem = f"{damage.problem} Its staged header is not the one in the store."
                raise damage.replace(problem, "Recreate the pod, or stage into an empty directory.")
            tally.add(check.start, header)
        in_order = sorted(state.segments, key=lambda segment: segment.start)
        reads = self._read(stored, [(segment.start, segment.end) for segment in in_order])
        for item, group in itertools.groupby(in_order, key=lambda segment: segment.item):
            segments = list(group)
            fresh = list(itertools.islice(reads, len(segments)))
            for segment, data in zip(segments, fresh, strict=True):
                tally.add(segment.start, data)
            if not all(segment.is_same(data) for segment, data in zip(segments, fresh, strict=True)):
                twice = False
                yield from _replace(item, segments, fresh, damage)
        if not tally.passed():
            damage = self._mismatch(stored, check, expectation, twice)
            raise damage.replace(f"{damage.problem} A second read did not match either.")
        return True

    def _read(self, stored: StoredObject, ranges: list[tuple[int, int]]) -> Iterator[bytes]:
        ahead: deque[Future[bytes]] = deque()
        for start, end in ranges:
            ahead.append(self._loop.submit(self._store.read(stored, start, end)))
            if len(ahead) == _READS_AT_ONCE:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def _mismatch(
        self, stored: StoredObject, check: Check, expectation: Expectation, twice: bool = False
    ) -> ModelstageError:
        where, uri = self._store.describe(stored.key), self._store.uri(stored.key)
        return self._evidence.mismatch(where, check, uri=uri, path=expectation.path, twice=twice)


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
