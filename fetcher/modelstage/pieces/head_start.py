"""Fetches pieces while vLLM boots: into the node cache if there is one, else into the window.

It claims no more once a rank begins to load. The ranks wait for those that are under way, and free them all.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from modelstage.errors import as_failure, volume_errors
from modelstage.options import Options
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.folder import PieceFolder, State, Writer, footprint
from modelstage.pieces.layout import LARGEST_PIECE, Piece, shards_with, tensors_of
from modelstage.pieces.window import (
    LATE_SECONDS,
    LOW_MEMORY,
    Window,
    forget_ended_streams,
    has_readers,
    size_for_head_start,
)
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Stages, head_start_declined, loads_of, stages_of
from modelstage.status.summary import summarise
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.stores.retry import stall_window
from modelstage.system.files import try_lock
from modelstage.system.resources import is_memory_backed, memory_headroom, usable_cores
from modelstage.system.tasks import cancel, gather_or_cancel, in_thread

TICK = 0.1
_SMALL_REST = 0.125


def pieces_at_once() -> int:
    return min(32, max(8, 4 * usable_cores()))


async def fill(
    store: Store, folder: PieceFolder, pieces: Iterator[Piece], on_written: Callable[[Piece], None]
) -> None:
    """Those that others have written or claimed are passed over. Raises OSError if a write fails."""

    async def work() -> None:
        for piece in pieces:
            if folder.look(piece) is State.MISSING and (claim := folder.claim(piece)):
                with contextlib.closing(claim):
                    await store.copy(piece.stored, claim.write, piece.offset, piece.end)
                    claim.seal(Writer.PREFETCHER)
                on_written(piece)

    await gather_or_cancel(work() for _ in range(pieces_at_once()))


class Start:
    """The pod's start, as its records tell of it."""

    def __init__(self, staged: StagedModel, options: Options, progress: Progress) -> None:
        self.staged = staged
        self.options = options
        self.progress = progress
        self.patience = stall_window(options.timeout)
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
        elif len(loads) >= loads[0].local_ranks or time.monotonic() - self._busy_at > LATE_SECONDS:
            return False
        ours = {"source": manifest.source, "revision": manifest.revision} in status.models
        return ours and not (restarted or head_start_declined(records) or status.phase == "serving")

    def shards(self, *, drafts: bool = True) -> list[tuple[list[Piece], list[Piece]]]:
        """For each that this node loads from: all of its pieces, and those that it surely needs."""
        if is_loaded := tensors_of(self.staged, self.stages, drafts=drafts):
            return list(shards_with(self.staged, is_loaded))
        log.info("head_start_off", why="the config does not tell which layers this node's stages have")
        return []

    async def fetch(self, folder: PieceFolder, pieces: Iterable[Piece], written: list[Piece]) -> None:
        manifest = self.staged.manifest
        try:
            async with open_store(
                manifest.location, manifest.connection, self.options.timeout, self.progress
            ) as store:
                with volume_errors(folder.path):
                    await fill(store, folder, iter(pieces), written.append)
            log.info("head_start_filled", bytes=sum(piece.size for piece in written))
        except Exception as error:
            log.warning("head_start_stopped", why=as_failure(error).problem)

    async def follow(self, filling: "asyncio.Task[None]", tick: Callable[[], None] = lambda: None) -> bool:
        """Until the load is over, or until the server names other stages, which returns True."""
        stages = self.stages
        try:
            while self.goes_on():
                if self.stages != stages and not self.is_loading:
                    return True
                tick()
                await asyncio.sleep(TICK)
            return False
        finally:
            await cancel(filling)


async def run_head_start(
    staged: StagedModel, options: Options, progress: Progress, *, reserved: int | None = None
) -> None:
    """Run until the load is over. A failure here costs time, never the start.

    `reserved` is what vLLM will take from this process's cgroup. A folder is read in place, and gets none.
    """
    start = Start(staged, options, progress)
    try:
        if staged.manifest.kind != "model" or staged.manifest.location.path:
            _free_abandoned(options)
        elif not (options.node_cache and progress.state_dir and await _into_cache(start, reserved)):
            await _into_window(start, reserved)
    except Exception as error:
        log.warning("head_start_off", why=as_failure(error).problem)


async def _into_cache(start: Start, reserved: int | None) -> bool:
    """False if it has no room for the model. Else this also fetches what the load had no time to write."""
    options = start.options
    assert options.node_cache
    keep_free = 4 * LOW_MEMORY if reserved is None else max(reserved, memory_headroom() // 2)
    keep_free += pieces_at_once() * LARGEST_PIECE  # They are claimed before they take memory.
    cache = NodeCache(options.node_cache, options.node_cache_size, start.patience, keep_free=keep_free)

    def fitting() -> Iterator[Piece]:
        taken = (piece for piece in wanted if cache.takes(piece))
        return itertools.takewhile(lambda _: not cache.is_in_memory or cache.keeps_up(), taken)

    def lacks_little() -> bool:
        """What a load skips, such as an unused draft, would keep a new pod from starting in an outage."""
        lacking = sum(piece.size for piece in wanted if not cache.has(piece))
        return 0 < lacking <= _SMALL_REST * sum(piece.size for piece in wanted)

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
                early = itertools.takewhile(lambda _: not start.is_loading, fitting())
            names = await in_thread(functools.partial(cache.names_in, list({p.identity for p in wanted})))
            held = sum(piece.size for piece in wanted if piece.name in names)
            with start.progress.fetching_ahead(sum(piece.size for piece in wanted), held):
                again = await start.follow(asyncio.create_task(start.fetch(cache, early, [])))
            if not again and (start.outran_cache or await in_thread(lacks_little)):
                log.info("node_cache_top_up", folder=options.node_cache)
                await start.fetch(cache, fitting(), [])
    return True


async def _into_window(start: Start, reserved: int | None) -> None:
    options, folder = start.options, start.options.buffer_dir
    if options.head_start == 0:
        _free_abandoned(options)
        return None
    if not (folder and start.progress.state_dir and is_memory_backed(folder)):
        report = log.info if options.head_start is None else log.warning
        why = "it needs --state-dir, and a memory-backed volume there or at --head-start-dir"
        report("head_start_off", why=why)
        return None
    with volume_errors(folder):
        window = Window.at(folder, start.patience)
        while True:  # One prefetcher for each pod; another takes over if it dies.
            with try_lock(folder) as ours:
                if ours:
                    return await _WindowFiller(start, window, reserved).run()
            await asyncio.sleep(5 * TICK)


class _WindowFiller:
    """The one prefetcher of a window. What it leaves at its end, it frees."""

    def __init__(self, start: Start, window: Window, reserved: int | None) -> None:
        self._start = start
        self._window = window
        self._reserved = reserved
        self._held: list[Piece] = []
        self._is_short = False

    async def run(self) -> None:
        start = self._start
        try:
            if not (again := start.goes_on()):
                _free_all_but(self._window, set())
            while again:
                # The model's own load would free a draft's pieces, before the draft comes for them.
                shards = await in_thread(functools.partial(start.shards, drafts=False))
                wanted = [piece for _, pieces in shards for piece in pieces]
                # A dead prefetcher's pieces of this revision are kept.
                _free_all_but(self._window, {piece.name for piece in wanted})
                found = self._window.contents()
                self._held = [p for p in wanted if p.name in found and self._window.look(p) is State.WHOLE]
                filling = start.fetch(self._window, self._affordable(wanted), self._held)
                sizes = (sum(piece.size for piece in pieces) for pieces in (wanted, self._held))
                with start.progress.fetching_ahead(*sizes):
                    again = await start.follow(asyncio.create_task(filling), self._watch_memory)
        finally:
            if not has_readers(self._window):
                for piece in self._held:
                    self._window.discard(piece)
            start.progress.head_start_holds(0)

    def _affordable(self, wanted: list[Piece]) -> Iterator[Piece]:
        asked, held = self._start.options.head_start, set(self._held)
        left = size_for_head_start(self._window.path, asked, reserved=self._reserved)
        log.info("head_start", budget_bytes=left, folder=self._window.path)
        left -= sum(footprint(piece.size) for piece in held) if asked else 0
        for piece in (piece for piece in wanted if piece not in held):
            left -= footprint(piece.size)
            if left < 0 or self._is_short or self._start.is_loading or has_readers(self._window):
                return
            yield piece

    def _watch_memory(self) -> None:
        if self._start.is_loading:
            found = self._window.contents()
            self._held[:] = [piece for piece in self._held if piece.name in found]
        if self._held and (shortage := LOW_MEMORY - memory_headroom()) > 0:
            self._is_short = True
            log.warning("head_start_shrinking", why="memory is short")
            shortage += 2 * LOW_MEMORY
            while self._held and shortage > 0:
                self._window.discard(piece := self._held.pop())
                shortage -= piece.size
        self._start.progress.head_start_holds(sum(piece.size for piece in self._held))


def _free_abandoned(options: Options) -> None:
    """A killed prefetcher's pieces, which nobody else would free."""
    if folder := options.buffer_dir:
        with contextlib.suppress(OSError), try_lock(folder) as abandoned:
            if abandoned:
                _free_all_but(Window(folder, 0), set())


def _free_all_but(window: Window, kept: set[str]) -> None:
    """While ranks read, the window is theirs to free."""
    if not has_readers(window):
        forget_ended_streams(window)
        for name in window.contents().keys() - kept:
            window.remove(name)
