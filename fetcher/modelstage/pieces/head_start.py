"""Fetches pieces into a folder while vLLM boots: the node cache if there is one, else a sidecar's, in memory.

It claims no more once a rank begins to load. The reader waits for those that are under way.
"""

import asyncio
import contextlib
import functools
import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from modelstage.errors import as_failure, volume_errors
from modelstage.options import Options
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.filler import REQUESTS, fill
from modelstage.pieces.folder import PieceFolder, State, footprint
from modelstage.pieces.layout import LARGEST_PIECE, Piece, shards_with, tensors_of
from modelstage.pieces.outage import needed_offline
from modelstage.policy import Policy
from modelstage.proof import Proof, prove
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Stages, head_start_declined, loads_of, stages_of
from modelstage.status.summary import summarise
from modelstage.stores.factory import open_store
from modelstage.stores.retry import stall_window
from modelstage.system.files import make_private_folder, try_lock
from modelstage.system.resources import LOW_MEMORY, is_memory_backed, machine_available, memory_headroom
from modelstage.system.sizes import MIB
from modelstage.system.tasks import cancel, in_thread

_TICK = 0.1
_SMALL_REST = 0.125
_LATE_SECONDS = 60.0  # After this, a rank that has not begun is not coming.
_OWN_NEEDS = 96 * MIB  # Bodies in flight, and room for the allocator.
_VOLUME_SLACK = 16 * MIB  # Progress records may share the volume, and passing its limit evicts the pod.


def size_for_head_start(asked: int | None, reserved: int | None = None) -> int:
    """What was asked for, or by default what is comfortable, but never memory that is not there.

    `reserved` is what vLLM will take from this process's cgroup. None means that it has its own.
    """
    memory = max(0, memory_headroom() - _OWN_NEEDS - (reserved or 0))
    if asked is not None:
        return min(asked, memory)
    if reserved is not None:
        memory //= 2  # vLLM's own use is an estimate.
    # Where no limit is set, the headroom is the node's, which other pods count on too.
    return min(memory * 9 // 10, machine_available() // 2)


def to_give_back(held: int) -> int:
    """How many bytes to free, so that the container is not killed. It may be more than head start holds."""
    if (shortage := LOW_MEMORY - memory_headroom()) <= 0:
        return 0
    if held:
        log.warning("head_start_shrinking", why="memory is short")
    return shortage + 2 * LOW_MEMORY


def is_being_filled(folder: Path | None) -> bool:
    """Whether a sidecar looks after this folder."""
    with contextlib.suppress(OSError):
        if folder:
            with try_lock(folder, shared=True) as is_free:
                return not is_free
    return False


class _Start:
    """The pod's start, as its records tell of it."""

    def __init__(self, proof: Proof, options: Options, progress: Progress) -> None:
        self.proof, self.staged = proof, proof.staged
        self.options = options
        self.progress = progress
        self.claim_seconds = stall_window(options.timeout)
        self.is_loading = self.outran_cache = False
        self.stages: Stages | None = None
        self._busy_at = 0.0

    def goes_on(self) -> bool:
        """Look at the records again. False once the load is over, or will have no use for head start."""
        records, manifest = self.progress.all_records(), self.staged.manifest
        status, loads = summarise(records), loads_of(records)
        restarted, self.is_loading = self.is_loading and not loads, bool(loads)
        self.outran_cache = any(load.outran_cache for load in loads)
        self.stages = stages_of(records) or Stages.hinted(self.options.pipeline_stage)
        if not loads or any(load.active for load in loads):
            self._busy_at = time.monotonic()
        elif len(loads) >= loads[0].local_ranks or time.monotonic() - self._busy_at > _LATE_SECONDS:
            return False
        ours = {"source": manifest.source, "revision": manifest.revision} in status.models
        return ours and not (restarted or head_start_declined(records) or status.phase == "serving")

    def shards(self, *, drafts: bool = True) -> list[tuple[list[Piece], list[Piece]]]:
        """For each that this node loads from: all of its pieces, and those that it surely needs."""
        if is_loaded := tensors_of(self.staged, self.stages, drafts=drafts):
            return list(shards_with(self.proof, is_loaded))
        log.info("head_start_off", why="the config does not tell which layers this node's stages have")
        return []

    async def fetch(
        self, folder: PieceFolder, pieces: Iterable[Piece], written: list[Piece], *, early: bool = True
    ) -> None:
        """If it is `early`, it leaves the rest to a load that begins."""
        manifest = self.staged.manifest
        try:
            async with open_store(
                manifest.location, manifest.connection, self.options.timeout, self.progress
            ) as store:
                with volume_errors(folder.path):
                    await fill(store, folder, pieces, written.append, lambda: early and self.is_loading)
            log.info("head_start_filled", bytes=sum(piece.size for piece in written))
        except Exception as error:
            log.warning("head_start_stopped", why=as_failure(error).problem)

    async def follow(self, fetching: "asyncio.Task[None]", tick: Callable[[], None] = lambda: None) -> bool:
        """Until the load is over, or until the server names other stages, which returns True."""
        stages = self.stages
        try:
            while self.goes_on():
                if self.stages != stages and not self.is_loading:
                    return True
                tick()
                await asyncio.sleep(_TICK)
            return False
        finally:
            await cancel(fetching)


async def run_head_start(staged: StagedModel, options: Options, progress: Progress) -> None:
    """A sidecar's, until the load is over. A failure here costs time, never the start."""
    try:
        if staged.manifest.kind != "model" or staged.manifest.location.path:  # A folder is read in place.
            _free_abandoned(options)
            return
        proof = await in_thread(lambda: prove(staged, Policy.of(options)))
        if not await fill_cache(proof, options, progress):
            await _fill_memory(_Start(proof, options, progress))
    except Exception as error:
        log.warning("head_start_off", why=as_failure(error).problem)


async def fill_cache(proof: Proof, options: Options, progress: Progress, reserved: int | None = None) -> bool:
    """Before the load, and after it with what that left out. False if no cache has room for the model."""
    if not (options.node_cache and progress.state_dir):
        return False
    start = _Start(proof, options, progress)
    keep_free = 4 * LOW_MEMORY if reserved is None else max(reserved, memory_headroom() // 2)
    keep_free += REQUESTS * LARGEST_PIECE  # They are claimed before they take memory.
    cache = NodeCache(options.node_cache, options.node_cache_size, start.claim_seconds, keep_free=keep_free)

    def fitting() -> Iterator[Piece]:
        taken = (piece for piece in wanted if cache.takes(piece))
        return itertools.takewhile(lambda _: not cache.is_in_memory or cache.keeps_up(), taken)

    def cached() -> int:
        return sum(piece.size for piece in wanted if cache.has(piece))

    def lacks_little() -> bool:
        """What a load skips, such as an unused draft, would keep a new pod from starting in an outage."""
        total = sum(piece.size for piece in wanted)
        return 0 < total - cached() <= _SMALL_REST * total

    with contextlib.closing(cache):
        again = start.goes_on()
        while again:
            shards = await in_thread(start.shards)
            await in_thread(functools.partial(cache.admit, [pieces for pieces, _ in shards]))
            wanted = [piece for _, pieces in shards for piece in pieces]
            if wanted and not cache.takes(wanted[0]) and cache.look(wanted[0]) is State.MISSING:
                return False
            early: Iterable[Piece] = ()
            if options.head_start != 0:
                log.info("head_start", folder=options.node_cache)
                early = fitting()
            held = await in_thread(cached)
            with start.progress.fetching_ahead(sum(piece.size for piece in wanted), held):
                again = await start.follow(asyncio.create_task(start.fetch(cache, early, [])))
            evidence = proof.evidence if proof.policy.verify else None
            wanted = [piece for shard in shards for piece in needed_offline(cache, evidence, *shard)]
            if not again and (start.outran_cache or await in_thread(lacks_little)):
                log.info("node_cache_top_up", folder=options.node_cache)
                await start.fetch(cache, fitting(), [], early=False)
    return True


async def _fill_memory(start: _Start) -> None:
    options, folder = start.options, start.options.head_start_folder
    if options.head_start == 0:
        _free_abandoned(options)
        return None
    if not (folder and start.progress.state_dir and is_memory_backed(folder)):
        report = log.info if options.head_start is None else log.warning
        why = "it needs --state-dir, and a memory-backed volume there or at --head-start-dir"
        report("head_start_off", why=why)
        return None
    with volume_errors(folder):
        make_private_folder(folder)
        while True:  # One sidecar fills it. Another takes over if that dies.
            with try_lock(folder) as ours:
                if ours:
                    return await _MemoryFolder(start, PieceFolder(folder, start.claim_seconds)).run()
            await asyncio.sleep(5 * _TICK)


class _MemoryFolder:
    """Fills it within a budget. The reader removes what it takes, and this frees the rest at the end."""

    def __init__(self, start: _Start, folder: PieceFolder) -> None:
        self._start = start
        self._folder = folder
        self._held: list[Piece] = []
        self._is_short = False

    async def run(self) -> None:
        start, folder = self._start, self._folder
        try:
            again = start.goes_on()
            while again:
                # The model's own load would free a draft's pieces, before the draft comes for them.
                shards = await in_thread(functools.partial(start.shards, drafts=False))
                wanted = [piece for _, pieces in shards for piece in pieces]
                folder.clear({piece.name for piece in wanted})  # A dead sidecar's of this revision are kept.
                self._held = [piece for piece in wanted if folder.look(piece) is State.WHOLE]
                fetching = start.fetch(folder, self._affordable(wanted), self._held)
                sizes = (sum(piece.size for piece in pieces) for pieces in (wanted, self._held))
                with start.progress.fetching_ahead(*sizes):
                    again = await start.follow(asyncio.create_task(fetching), self._watch_memory)
        finally:
            folder.clear()
            start.progress.head_start_holds(0)

    def _affordable(self, wanted: list[Piece]) -> Iterator[Piece]:
        asked, held = self._start.options.head_start, {piece.name for piece in self._held}
        volume = shutil.disk_usage(self._folder.path).free - _VOLUME_SLACK
        left = max(0, min(size_for_head_start(asked), volume))
        log.info("head_start", budget_bytes=left, folder=self._folder.path)
        left -= sum(footprint(piece.size) for piece in self._held) if asked else 0
        for piece in (piece for piece in wanted if piece.name not in held):
            left -= footprint(piece.size)
            if left < 0 or self._is_short:
                return
            yield piece

    def _watch_memory(self) -> None:
        if self._start.is_loading:
            found = {path.name for path in self._folder.path.iterdir()}
            self._held[:] = [piece for piece in self._held if piece.name in found]
        size = sum(piece.size for piece in self._held)
        most = size - to_give_back(size)
        while self._held and size > most:
            self._is_short = True
            self._folder.discard(piece := self._held.pop())
            size -= piece.size
        self._start.progress.head_start_holds(size)


def _free_abandoned(options: Options) -> None:
    """A killed sidecar's pieces."""
    if (folder := options.head_start_folder) and not is_being_filled(folder):
        PieceFolder(folder, 0).clear()
