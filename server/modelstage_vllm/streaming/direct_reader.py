"""Reads a stream's spans into the streamer's own ring, where there are no pieces to take or to give."""

import contextlib
from collections.abc import Generator
from typing import Any

from modelstage_vllm.streaming.attempts import Attempts
from modelstage_vllm.streaming.reading import Reading, no_bytes
from modelstage_vllm.streaming.runai import Range, StreamerFailed, StreamerRun
from modelstage_vllm.streaming.spans import Span


class DirectReader:
    """Each span with its bytes, once."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._remote = [span for span in reading.spans if span.size]
        self._ranges = [Range(span.stored, span.offset, span.size) for span in self._remote]

    def run(self) -> Generator[tuple[Span, Any], None, None]:
        reading = self._reading
        reading.log(head_start_bytes=0)
        reading.stalls.restart_clock()
        yield from self._read_together() if reading.settings.distributed else self._read_alone()
        reading.versions.confirm()

    def _start(self, ranges: list[Range]) -> StreamerRun:
        return StreamerRun(ranges, self._reading.store, self._reading.variables, self._reading.settings)

    def _read_alone(self) -> Generator[tuple[Span, Any], None, None]:
        reading = self._reading
        attempts = Attempts(
            self._ranges,
            self._start,
            reading.stalls,
            outstanding=reading.outstanding,
            request=reading.tuning.request_bytes,
        )
        with contextlib.closing(attempts):
            arrivals = iter(attempts)
            for span in reading.spans:
                yield span, next(arrivals) if span.size else no_bytes()
                reading.stalls.restart_clock()
            attempts.close(wait=True)

    def _read_together(self) -> Generator[tuple[Span, Any], None, None]:
        """Ranks take turns, so the order is the streamer's, and a rank may be waiting for another's read."""
        spans, stalls, delivered = self._reading.spans, self._reading.stalls, 0

        def next_span() -> Span:
            return spans[min(delivered, len(spans) - 1)]

        def watch() -> None:
            stalls.watch(next_span().stored, by_traffic=False)

        with contextlib.closing(self._start(self._ranges)) as run:
            try:
                for number, data in run.arrivals(watch):
                    delivered += 1
                    yield self._remote[number], data
                    del data
                    stalls.restart_clock()
            except StreamerFailed as failure:  # The other ranks cannot go back with this one.
                raise stalls.explain(next_span().stored, str(failure)) from None
            yield from ((span, no_bytes()) for span in spans if not span.size)
            run.close(watch)
