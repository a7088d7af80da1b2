"""Joins head start's bytes with the streamer's, and resumes after a failure where it left off."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from modelstage.head_start.buffer import held_from, pieces_in
from modelstage.host import memory_headroom, usable_cores
from modelstage.logs import log
from modelstage.manifest import Manifest
from modelstage.progress import Progress
from modelstage_vllm.streaming.early import Due, read_early
from modelstage_vllm.streaming.native import Attempt, AttemptFailed, Range
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.tuning import Host, tune
from modelstage_vllm.streaming.witness import Witness

_MAX_EARLY_THREADS = 16


class Delivery:
    def __init__(
        self,
        manifest: Manifest,
        dues: list[Due],
        settings: StreamSettings,
        progress: Progress,
        tick: Callable[[], None],
    ) -> None:
        self._manifest = manifest
        self._settings = settings
        self._tick = tick
        self._witness = Witness(
            manifest, list(dict.fromkeys(d.stored for d in dues)), settings.timeout, progress
        )
        self._witness.confirm()
        largest, total = max(due.tensor.size for due in dues), sum(due.tensor.size for due in dues)
        self._host = Host(cores=usable_cores(), memory=memory_headroom(), ranks=settings.local_ranks)
        self._tuning = tune(self._host, latency=self._witness.latency, largest=largest, total=total)
        self._outstanding = self._tuning.ring_bytes(largest, total)
        pieces = pieces_in(None if settings.distributed else settings.buffer_dir)
        self._dues = [
            Due(d.stored, d.tensor, held_from(pieces, d.stored, d.tensor.offset, d.tensor.size)) for d in dues
        ]
        self._delivered = 0
        log.info(
            "streaming",
            source=manifest.source,
            rank=settings.rank,
            bytes=total,
            head_start_bytes=sum(due.early for due in self._dues),
            latency_seconds=round(self._witness.latency, 4),
            device=settings.device,
            **dataclasses.asdict(self._tuning),
        )

    def run(self) -> Generator[tuple[Due, Any], None, None]:
        self._witness.expect_more()
        while self._delivered < len(self._dues):
            try:
                with contextlib.closing(self._attempt(self._dues[self._delivered :])) as items:
                    for item in items:
                        self._delivered += 1
                        yield item
                        del item
                        self._witness.expect_more()
            except AttemptFailed as failure:
                # The other ranks of a collective cannot go back with this one.
                self._witness.recover(self._next.stored, str(failure), final=self._settings.distributed)
        self._witness.confirm()

    @property
    def _next(self) -> Due:
        return self._dues[min(self._delivered, len(self._dues) - 1)]

    def _watch(self) -> None:
        self._tick()
        self._witness.watch(self._next.stored, self._outstanding)

    def _attempt(self, dues: list[Due]) -> Generator[tuple[Due, Any], None, None]:
        remote = [due for due in dues if due.early < due.tensor.size]
        bucket = self._manifest.bucket
        ranges = [
            Range(
                f"s3://{bucket}/{due.stored.key}", due.tensor.offset + due.early, due.tensor.size - due.early
            )
            for due in remote
        ]
        # It starts at once, so that its ring fills while the early tensors are delivered.
        attempt = Attempt(
            ranges, self._manifest.connection, self._witness.credentials, self._tuning, self._settings
        )
        arrivals = attempt.arrivals(self._watch)
        try:
            if self._settings.distributed:  # Ranks take turns, so the order is the streamer's.
                yield from ((remote[number], data) for number, data in arrivals)
                yield from ((due, None) for due in dues if not due.tensor.size)
            else:
                yield from self._joined(dues, _in_order(arrivals))
            attempt.close(self._watch)
        finally:
            attempt.close()

    def _joined(self, dues: list[Due], remote: Iterator[Any]) -> Iterator[tuple[Due, Any]]:
        threads = min(max(1, self._host.cores // self._host.ranks), _MAX_EARLY_THREADS)
        early = read_early(self._settings.buffer_dir or Path(), [due for due in dues if due.early], threads)
        for due in dues:
            if not due.early:
                yield due, next(remote) if due.tensor.size else None
                continue
            try:
                data = torch.from_numpy(next(early))
            except OSError as error:
                log.warning("head_start_lost", cause=str(error))
                self._dues = [Due(due.stored, due.tensor) for due in self._dues]
                return
            if due.early < due.tensor.size:
                data[due.early :] = next(remote)
            yield due, data
            del data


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
