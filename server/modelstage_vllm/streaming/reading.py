"""What a stream has however it reads: the version checks, the streamer's settings and the stall detector."""

import dataclasses
from typing import Any

import torch

from modelstage.manifest import Manifest
from modelstage.model.listing import StoredObject
from modelstage.status.logs import log
from modelstage.stores.interface import Store
from modelstage.system.tasks import BackgroundLoop
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import Span
from modelstage_vllm.streaming.stalls import StallDetector
from modelstage_vllm.streaming.tuning import Host, for_collective, tune
from modelstage_vllm.streaming.versions import VersionCheck

_ASSUMED_LATENCY = 0.02


class Reading:
    """Making it checks every shard's version, unless the store is known to be `offline`."""

    def __init__(
        self,
        store: Store,
        loop: BackgroundLoop,
        manifest: Manifest,
        spans: list[Span],
        settings: StreamSettings,
        *,
        offline: bool,
    ) -> None:
        self.store = store
        self.progress = store.progress
        self.spans = spans
        self.settings = settings
        self.is_offline = offline
        self.load = f"{manifest.revision} {settings.purpose}"
        """What the local ranks that share a read have in common."""
        self.versions = VersionCheck(store, loop, list(dict.fromkeys(span.stored for span in spans)))
        self._source = manifest.source
        self._latency = _ASSUMED_LATENCY if offline else self.versions.begin()
        largest, total = max(span.size for span in spans), sum(span.size for span in spans)
        host = Host.here(settings.local_ranks)
        self.tuning = tune(
            host, store.in_flight_variable, latency=self._latency, largest=largest, total=total
        )
        if settings.distributed and torch.distributed.is_initialized():
            ranks = min(settings.local_ranks, torch.distributed.get_world_size())
            self.tuning = for_collective(self.tuning, host, ranks, largest=largest, total=total)
        self.variables = self.tuning.environment(store.in_flight_variable)
        self.outstanding = self.tuning.ring_bytes(largest, total)
        """The most that is read ahead into the process's own memory."""
        self.stalls = StallDetector(
            store, self.versions, settings.timeout, self.progress, outstanding=self.outstanding
        )

    def recover(self, stored: StoredObject, message: str) -> None:
        """After a failure: return when reading is worth another try, or raise the cause."""
        if self.is_offline:
            self.versions.confirm()
            self.is_offline = False
        else:
            self.stalls.recover(stored, message)

    def log(self, **more: object) -> None:
        log.info(
            "streaming",
            source=self._source,
            rank=self.settings.rank,
            bytes=sum(span.size for span in self.spans),
            latency_seconds=round(self._latency, 4),
            device=self.settings.device,
            **more,
            **dataclasses.asdict(self.tuning),
        )


def no_bytes() -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu")
