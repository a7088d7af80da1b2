"""What one stream has to work with: the node's cache and window, the streamer's settings and its watchers."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from modelstage.integrity.checks import Check
from modelstage.model.listing import StoredObject
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import Piece, cut, pieces_with
from modelstage.pieces.window import Window
from modelstage.staged import Manifest, ShardRead, StagedModel
from modelstage.status.logs import log
from modelstage.stores.interface import Store
from modelstage.stores.retry import stall_window
from modelstage.system.tasks import BackgroundLoop
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import Span
from modelstage_vllm.streaming.stalls import StallDetector, VersionCheck
from modelstage_vllm.streaming.tuning import Host, for_collective, tune

_ASSUMED_LATENCY = 0.02


@dataclass(frozen=True)
class Node:
    """What the node has for one stream: a cache, a window or both."""

    pieces: dict[StoredObject, list[Piece]]
    """All those of each shard that is read."""
    cache: NodeCache | None
    cached: set[str]
    """The names that the cache had when the stream began."""
    window: Window | None
    head_start: Window | None
    """The pod's window, if the ranks cannot write to it and share through another."""
    ahead: set[str]
    """The names that this had."""

    def has_cached(self, reads: list[ShardRead]) -> bool:
        """Whether the cache has all of these tensors."""
        wanted = (pieces_with(self.pieces[read.shard.stored], read.tensors) for read in reads if read.tensors)
        return bool(self.cached) and all(piece.name in self.cached for each in wanted for piece in each)

    def discard(self, stored: StoredObject, check: Check) -> None:
        """The verifier has found damage here, which the cache must not hand to the next start."""
        for piece in self.pieces[stored]:
            if self.cache and piece.offset < check.end and check.start < piece.end:
                self.cache.discard(piece)


@contextlib.contextmanager
def open_node(
    staged: StagedModel | None, reads: list[ShardRead], settings: StreamSettings
) -> Iterator[Node | None]:
    """None for a stream that reads straight into the streamer's ring. A folder is always read in place."""
    if staged is None or staged.manifest.location.path or not _may_use_pieces(settings):
        yield None
        return
    patience = stall_window(settings.timeout)
    window = _window(settings, patience)
    if not (window or settings.node_cache):
        yield None
        return
    # Not cut by `reads`, which lack what this rank skips: all ranks must arrive at the same pieces.
    keys, shards = {read.shard.key for read in reads}, staged.manifest.shards.items()
    pieces = {shard.stored: cut(staged, path) for path, shard in shards if shard.key in keys}
    head_start = None
    if window and settings.buffer_dir and window.path != settings.buffer_dir:
        head_start = Window(settings.buffer_dir, patience)
    ahead = set(head_start.contents() if head_start else ())
    if not settings.node_cache:
        yield Node(pieces, None, set(), window, head_start, ahead)
        return
    with contextlib.closing(NodeCache(settings.node_cache, settings.node_cache_size, patience)) as cache:
        used = [pieces[read.shard.stored] for read in reads if read.tensors and pieces[read.shard.stored]]
        cache.admit(used)
        cached = cache.names_in([each[0].identity for each in used])
        yield Node(pieces, cache, cached, window, head_start, ahead)


def _may_use_pieces(settings: StreamSettings) -> bool:
    if settings.distributed and settings.node_cache:
        log.warning("node_cache_off", why="distributed streaming does not use it")
    elif settings.device != "cpu" and settings.node_cache:
        log.warning("device_ring_off", why="the node cache needs the weights in host memory")
        return True
    elif settings.device != "cpu" and settings.sharers > 1 and not settings.distributed:
        log.warning("sharing_off", why="with --device-ring, each rank reads for itself")
    return settings.device == "cpu" and not settings.distributed


def _window(settings: StreamSettings, patience: float) -> Window | None:
    if settings.sharers > 1:
        try:
            return Window.for_ranks(settings.buffer_dir, patience)
        except OSError as error:
            log.warning("sharing_off", why=f"each rank reads for itself, for lack of shared memory: {error}")
    window = Window(settings.buffer_dir, patience) if settings.buffer_dir else None
    return window if window and window.contents() else None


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
        self.stalls = StallDetector(store, self.versions, settings.timeout, self.outstanding)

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
