"""Reads a stream's spans into the streamer's own ring, where there are no pieces to take or to give.

One failed request ends a run, and loses all that it had read ahead. So the runs after a failure are short,
and each request of theirs is a range of its own, which is kept. They grow until one can take all the rest.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch

from modelstage_vllm.streaming.reading import Reading, no_bytes
from modelstage_vllm.streaming.runai import StreamerFailed, StreamerRun
from modelstage_vllm.streaming.spans import Span

_SHRINK, _GROW = 4, 2


class _Attempts:
    """The bytes of each range in order, from as many runs as it takes. It starts at once, so close it."""

    def __init__(self, ranges: list[Span], reading: Reading) -> None:
        self._ranges = ranges
        self._reading = reading
        self._stalls = reading.stalls
        self._done = 0
        self._partial: Any = None  # The next range, of which `_kept` bytes have come.
        self._kept = 0
        self._limit: int | None = None  # The most requests in a run.
        self._run = StreamerRun(ranges, reading)

    def __iter__(self) -> Iterator[Any]:
        while self._done < len(self._ranges):
            try:
                for data in _in_order(self._run.arrivals(self._watch)):
                    if (data := self._completed_by(data)) is not None:
                        yield data
                    del data
                    self._stalls.restart_clock()
                self._run.close(self._watch)
                self._limit = self._limit and self._limit * _GROW
                if self._limit and self._limit > self._requests_ahead():
                    self._limit = None
            except StreamerFailed as failure:
                self._stalls.recover(self._next.stored, str(failure))
                self._limit = max(1, (self._limit or self._requests_ahead()) // _SHRINK)
            if self._done < len(self._ranges):
                rest = self._rest(split=self._limit is not None)
                self._run = StreamerRun(list(itertools.islice(rest, self._limit)), self._reading)

    def close(self, *, wait: bool = False) -> None:
        self._run.close(self._watch if wait and self._ranges else None)

    @property
    def _next(self) -> Span:
        return self._ranges[min(self._done, len(self._ranges) - 1)]

    def _watch(self) -> None:
        self._stalls.watch(self._next.stored, by_traffic=self._run.is_on_the_network)

    def _rest(self, *, split: bool) -> Iterator[Span]:
        kept = self._kept
        for whole in itertools.islice(self._ranges, self._done, None):
            step = self._reading.tuning.request_bytes if split else whole.size
            for at in range(kept, whole.size, step):
                yield Span(whole.stored, whole.offset + at, min(step, whole.size - at), [])
            kept = 0

    def _requests_ahead(self) -> int:
        """How many a run without a limit would have begun or queued."""
        ends = itertools.accumulate(part.size for part in self._rest(split=True))
        return sum(1 for _ in itertools.takewhile(lambda end: end <= self._reading.outstanding, ends))

    def _completed_by(self, part: Any) -> Any:
        """The next range's bytes, or None if more of them are to come."""
        size = self._next.size
        if len(part) < size:
            if self._partial is None:
                self._partial = torch.empty(size, dtype=torch.uint8, device=part.device)
            self._partial[self._kept : self._kept + len(part)] = part
            self._kept += len(part)
            if self._kept < size:
                return None
            part, self._partial, self._kept = self._partial, None, 0
        self._done += 1
        return part


def _in_order(arrivals: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    """The streamer keeps the order by itself, unless the user has told it not to."""
    parked = {}
    wanted = 0
    for number, data in arrivals:
        parked[number] = data
        del data
        while wanted in parked:
            wanted += 1
            yield parked.pop(wanted - 1)


def read_directly(reading: Reading) -> Generator[tuple[Span, Any], None, None]:
    """Each span with its bytes, once."""
    reading.log(head_start_bytes=0)
    reading.stalls.restart_clock()
    read = _read_together if reading.settings.distributed else _read_alone
    yield from read(reading, [span for span in reading.spans if span.size])
    reading.versions.confirm()


def _read_alone(reading: Reading, remote: list[Span]) -> Iterator[tuple[Span, Any]]:
    with contextlib.closing(_Attempts(remote, reading)) as attempts:
        arrivals = iter(attempts)
        for span in reading.spans:
            yield span, next(arrivals) if span.size else no_bytes()
            reading.stalls.restart_clock()
        attempts.close(wait=True)


def _read_together(reading: Reading, remote: list[Span]) -> Iterator[tuple[Span, Any]]:
    """Ranks take turns, so the order is the streamer's, and a rank may be waiting for another's read."""
    spans, stalls, delivered = reading.spans, reading.stalls, 0

    def next_span() -> Span:
        return spans[min(delivered, len(spans) - 1)]

    def watch() -> None:
        stalls.watch(next_span().stored, by_traffic=False)

    with contextlib.closing(StreamerRun(remote, reading)) as run:
        try:
            for number, data in run.arrivals(watch):
                delivered += 1
                yield remote[number], data
                del data
                stalls.restart_clock()
        except StreamerFailed as failure:  # The other ranks cannot go back with this one.
            raise stalls.explain(next_span().stored, str(failure)) from None
        yield from ((span, no_bytes()) for span in spans if not span.size)
        run.close(watch)
