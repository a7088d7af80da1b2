"""Reads ranges with as many runs of the streamer as it takes.

One failed request ends a run, and loses all that it had read ahead. So the runs after a failure are short,
and each request of theirs is a range of its own, which is kept. They grow until one can take all the rest.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from modelstage_vllm.streaming.runai import Range, StreamerFailed, StreamerRun
from modelstage_vllm.streaming.stalls import StallDetector

_SHRINK, _GROW = 4, 2


class Attempts:
    """The bytes of each range, in order. It starts reading at once. Close it afterwards.

    `outstanding` is the most that the streamer asks for ahead, and `request` the size of its requests.
    """

    def __init__(
        self,
        ranges: list[Range],
        start: Callable[[list[Range]], StreamerRun],
        stalls: StallDetector,
        *,
        outstanding: int,
        request: int,
    ) -> None:
        self._ranges = ranges
        self._start = start
        self._stalls = stalls
        self._outstanding = outstanding
        self._request = request
        self._done = 0
        self._partial: Any = None  # The next range, of which `_kept` bytes have come.
        self._kept = 0
        self._limit: int | None = None  # The most requests in a run.
        self._run = start(ranges)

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
                self._run = self._start(list(itertools.islice(rest, self._limit)))

    def close(self, *, wait: bool = False) -> None:
        self._run.close(self._watch if wait and self._ranges else None)

    @property
    def _next(self) -> Range:
        return self._ranges[min(self._done, len(self._ranges) - 1)]

    def _watch(self) -> None:
        self._stalls.watch(self._next.stored, by_traffic=self._run.is_on_the_network)

    def _rest(self, *, split: bool) -> Iterator[Range]:
        kept = self._kept
        for whole in itertools.islice(self._ranges, self._done, None):
            step = self._request if split else whole.size
            for at in range(kept, whole.size, step):
                yield Range(whole.stored, whole.offset + at, min(step, whole.size - at))
            kept = 0

    def _requests_ahead(self) -> int:
        """How many a run without a limit would have begun or queued."""
        ends = itertools.accumulate(part.size for part in self._rest(split=True))
        return sum(1 for _ in itertools.takewhile(lambda end: end <= self._outstanding, ends))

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
