"""Holds the very bytes that vLLM is handed to their checks, in other threads.

A span waits for its checks where that takes little memory. A store's CRC or a signature covers a whole shard,
whose spans must go on before it is settled. If such a check fails, the damaged ones are delivered again.
"""

import bisect
import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import CRCS, Check, IsSame, Tally, tally_for
from modelstage.integrity.evidence import RESTART, Evidence, no_evidence
from modelstage.model.listing import StoredObject
from modelstage.pieces.outage import forget_checksum
from modelstage.status.records import NO_CHECK, Verified
from modelstage.stores.interface import Store
from modelstage.stores.retry import note_retry
from modelstage.system.sizes import MIB
from modelstage.system.tasks import THREAD_PREFIX, BackgroundLoop
from modelstage_vllm.streaming.reading import Node
from modelstage_vllm.streaming.spans import Expectation, Expectations, Span

_READS_AT_ONCE = 8
HELD = 64 * MIB
"""Spans wait for a check of up to this size."""
_AHEAD = 32 * MIB  # How far the hashing may run ahead of vLLM.
_LARGEST_TO_OVERLAP = 512 * MIB  # An embedding is larger, and is not worth holding another tensor beside.
_BATCH = 4 * MIB  # Less than this is not worth a task of its own.
_LARGEST_SEGMENT = 16 * MIB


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


_Batch = list[tuple[OpenCheck, Segment]]


class Repair:
    """Reads the bytes of a failed check again with our own client, one span and a few reads at a time."""

    def __init__(self, store: Store, loop: BackgroundLoop, evidence: Evidence, node: Node | None) -> None:
        self._node = node
        self._store = store
        self._loop = loop
        self._evidence = evidence

    def mend(self, state: OpenCheck, expectation: Expectation) -> Generator[Delivery, None, bool]:
        """Raises if the second read fails the check too. False if the check itself turns out to be wrong."""
        stored, check = state.stored, state.check
        if not self._loop.submit(self._store.stands_by(stored, check)).result():
            if self._node and self._node.cache:
                forget_checksum(self._node.cache, self._node.pieces[stored][0], check)
            if self._evidence.demands:
                raise no_evidence([stored.key])
            return False
        where, uri = self._store.describe(stored.key), self._store.uri(stored.key)
        mismatch = functools.partial(self._evidence.mismatch, where, check, uri=uri, path=expectation.path)
        damage = mismatch()
        if self._node:
            self._node.discard(stored, check)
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
            damage = mismatch(twice=twice)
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


class Verifier:
    """Nothing is proved until `run` is exhausted. It counts the bytes in `result`."""

    def __init__(self, expectations: Expectations, repair: Repair, result: Verified, threads: int) -> None:
        self._expectations = expectations
        self._repair = repair
        self._result = result
        self._pool = ThreadPoolExecutor(threads, f"{THREAD_PREFIX}-verifier")
        self._open: dict[tuple[StoredObject, int], OpenCheck] = {}
        self._queue: deque[tuple[Passing, list[OpenCheck]]] = deque()
        self._queued = 0

    def run(self, source: Iterable[tuple[Span, Any]]) -> Generator[Delivery, None, None]:
        try:
            for stored, expectation in self._expectations.items():
                for check in expectation.checks:
                    if check.start >= len(expectation.header):
                        break
                    self._opened(stored, check)
            for span, data in source:
                self._accept(Passing(span, data))
                del data
                while self._queue and self._is_due():
                    yield from self._release()
            while self._queue:
                yield from self._release()
            for state in list(self._open.values()):  # Those within a header, which no span has settled.
                yield from self._settle(state)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _opened(self, stored: StoredObject, check: Check) -> OpenCheck:
        if not (state := self._open.get((stored, check.start))):
            state = self._open[stored, check.start] = OpenCheck(stored, check, tally_for(check), check.size)
            if header := self._expectations[stored].header[check.start : check.end]:
                state.tally.add(check.start, header)
                state.missing -= len(header)
        return state

    def _accept(self, item: Passing) -> None:
        span, states = item.span, []
        if not (expectation := self._expectations.get(span.stored)):
            self._result.add(NO_CHECK, span.size)
        elif span.size:
            checks, end = expectation.checks, span.offset + span.size
            first = bisect.bisect_right(checks, span.offset, key=lambda check: check.end)
            last = bisect.bisect_left(checks, end, key=lambda check: check.start)
            states = [self._opened(span.stored, check) for check in checks[first:last]]
            self._submit(item, states)
        self._queue.append((item, states))
        self._queued += span.size

    def _submit(self, item: Passing, states: list[OpenCheck]) -> None:
        span = item.span
        # The device ring's bytes are copied back, in the order of the caller's CUDA stream.
        view = memoryview(item.data.cpu().numpy())
        batches: list[_Batch] = [[]]
        for state in states:
            start, end = max(state.check.start, span.offset), min(state.check.end, span.offset + span.size)
            for at in range(start, end, _LARGEST_SEGMENT):
                if batches[-1] and at - batches[-1][0][1].start >= _BATCH:
                    batches.append([])
                state.segments.append(segment := Segment(item, at, min(end, at + _LARGEST_SEGMENT)))
                batches[-1].append((state, segment))
            state.missing -= end - start
        for batch in batches:
            # A hash takes its bytes in order. The pool starts tasks in order too, so none waits for ever.
            earlier = {s.latest for s, _ in batch if s.latest and s.check.algorithm not in CRCS}
            views = [view[segment.start - span.offset : segment.end - span.offset] for _, segment in batch]
            item.work.append(future := self._pool.submit(_hash, earlier, batch, views))
            for state, _ in batch:
                state.latest = future

    def _is_due(self) -> bool:
        item, states = self._queue[0]
        if any(state.missing and state.check.size <= HELD for state in states):
            return self._queued - item.span.size > HELD  # Only ranks that take turns get this far apart.
        ahead = self._queued if item.span.size > _LARGEST_TO_OVERLAP else self._queued - item.span.size
        return ahead >= _AHEAD or all(future.done() for future in item.work)

    def _release(self) -> Iterator[Delivery]:
        item, states = self._queue.popleft()
        self._queued -= item.span.size
        item.wait()  # Always, since a model may write to its tensors.
        for state in states:
            if not state.missing and (state.stored, state.check.start) in self._open:
                yield from self._settle(state)
        yield Delivery(item.span, item.take())

    def _settle(self, state: OpenCheck) -> Iterator[Delivery]:
        assert not state.missing, "the stream left out bytes of a check"
        del self._open[state.stored, state.check.start]
        for segment in state.segments:
            segment.item.wait()
        expectation = self._expectations[state.stored]
        proved = state.tally.passed() or (yield from self._repair.mend(state, expectation))
        if size := sum(segment.end - segment.start for segment in state.segments):
            self._result.add(expectation.method if proved else NO_CHECK, size)


def _hash(earlier: set[Future[None]], batch: _Batch, views: list[memoryview]) -> None:
    for future in earlier:
        future.result()
    for (state, segment), view in zip(batch, views, strict=True):
        segment.is_same = state.tally.add(segment.start, view)
    views.clear()  # The pool lets go of a task late, and a view keeps a slot of the ring from its next use.
