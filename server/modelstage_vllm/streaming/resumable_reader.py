"""Joins head start's bytes with the streamer's, and resumes after a failure where it left off."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from modelstage.pieces.naming import buffered_bytes, pieces_in
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.system.tasks import BackgroundLoop
from modelstage_vllm.streaming.attempts import Attempts
from modelstage_vllm.streaming.head_start import copy_buffered, map_buffered
from modelstage_vllm.streaming.runai import Range, StreamerFailed, StreamerRun
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import Span
from modelstage_vllm.streaming.stalls import StallDetector
from modelstage_vllm.streaming.tuning import Host, for_collective, tune
from modelstage_vllm.streaming.versions import VersionCheck


class ResumableReader:
    """Each span with its bytes, once."""

    def __init__(
        self,
        store: Store,
        loop: BackgroundLoop,
        source: str,
        spans: list[Span],
        settings: StreamSettings,
        progress: Progress,
    ) -> None:
        self._source = source
        self._spans = spans
        self._settings = settings
        self._delivered = 0
        self._store = store
        self._versions = VersionCheck(store, loop, list(dict.fromkeys(span.stored for span in spans)))
        self._progress = progress

    def run(self) -> Generator[tuple[Span, Any], None, None]:
        if not self._spans:
            return
        self._plan(self._versions.begin())
        read = self._read_together if self._settings.distributed else self._read_alone
        while self._delivered < len(self._spans):  # Again only if head start's buffer is lost.
            self._stalls.restart_clock()
            with contextlib.closing(read(self._spans[self._delivered :])) as items:
                for item in items:
                    self._delivered += 1
                    yield item
                    del item
                    self._stalls.restart_clock()
        self._versions.confirm()

    def _plan(self, latency: float) -> None:
        spans, settings = self._spans, self._settings
        largest, total = max(span.size for span in spans), sum(span.size for span in spans)
        host = Host.here(settings.local_ranks)
        self._tuning = tune(
            host, self._store.in_flight_variable, latency=latency, largest=largest, total=total
        )
        if settings.distributed and torch.distributed.is_initialized():
            ranks = min(settings.local_ranks, torch.distributed.get_world_size())
            self._tuning = for_collective(self._tuning, host, ranks, largest=largest, total=total)
        self._outstanding = self._tuning.ring_bytes(largest, total)
        self._stalls = StallDetector(
            self._store, self._versions, settings.timeout, self._progress, outstanding=self._outstanding
        )
        pieces = pieces_in(None if settings.distributed else settings.buffer_dir)
        self._spans = [
            dataclasses.replace(span, buffered=buffered_bytes(pieces, span.stored, span.offset, span.size))
            for span in spans
        ]
        log.info(
            "streaming",
            source=self._source,
            rank=settings.rank,
            bytes=total,
            head_start_bytes=sum(span.buffered for span in self._spans),
            latency_seconds=round(latency, 4),
            device=settings.device,
            **dataclasses.asdict(self._tuning),
        )

    @property
    def _next(self) -> Span:
        return self._spans[min(self._delivered, len(self._spans) - 1)]

    def _start(self, ranges: list[Range]) -> StreamerRun:
        variables = self._tuning.environment(self._store.in_flight_variable)
        return StreamerRun(ranges, self._store, variables, self._settings)

    def _read_alone(self, spans: list[Span]) -> Generator[tuple[Span, Any], None, None]:
        # It starts at once, so that its ring fills while the buffered spans are delivered.
        attempts = Attempts(
            [_unbuffered(span) for span in spans if span.buffered < span.size],
            self._start,
            self._stalls,
            outstanding=self._outstanding,
            request=self._tuning.request_bytes,
        )
        with contextlib.closing(attempts):
            yield from self._joined(spans, iter(attempts))
            attempts.close(wait=True)

    def _read_together(self, spans: list[Span]) -> Generator[tuple[Span, Any], None, None]:
        """Ranks take turns, so the order is the streamer's, and a rank may be waiting for another's read."""

        def watch() -> None:
            self._stalls.watch(self._next.stored, by_traffic=False)

        remote = [span for span in spans if span.size]
        with contextlib.closing(self._start(list(map(_unbuffered, remote)))) as run:
            try:
                yield from ((remote[number], data) for number, data in run.arrivals(watch))
            except StreamerFailed as failure:  # The other ranks cannot go back with this one.
                raise self._stalls.explain(self._next.stored, str(failure)) from None
            yield from ((span, _no_bytes()) for span in spans if not span.size)
            run.close(watch)

    def _joined(self, spans: list[Span], remote: Iterator[Any]) -> Iterator[tuple[Span, Any]]:
        for span in spans:
            if not span.buffered:
                yield span, next(remote) if span.size else _no_bytes()
                continue
            try:
                take = copy_buffered if self._settings.demands else map_buffered
                data = take(self._settings.buffer_dir or Path(), span)
            except OSError as error:
                log.warning("head_start_lost", cause=str(error))
                self._spans = [dataclasses.replace(span, buffered=0) for span in self._spans]
                return
            if span.buffered < span.size:
                data[span.buffered :] = next(remote)
            yield span, data
            del data


def _no_bytes() -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def _unbuffered(span: Span) -> Range:
    return Range(span.stored, span.offset + span.buffered, span.size - span.buffered)
