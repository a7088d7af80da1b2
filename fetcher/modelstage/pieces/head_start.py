"""Fills the buffer until the load begins, then frees it behind the slowest local rank.

The loader takes one look at the buffer and streams the rest itself. So it never waits for this code,
which in turn stops fetching the moment a loader appears, leaving it the whole link.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modelstage.errors import as_failure, volume_errors
from modelstage.model.listing import StoredObject
from modelstage.options import Options
from modelstage.pieces.budget import LOW_MEMORY, buffer_size
from modelstage.pieces.naming import PIECE, piece_name, pieces_in, remove_pieces
from modelstage.staged import StagedModel
from modelstage.status.control import head_start_declined, loads_of
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Load, Record
from modelstage.status.summary import summarise
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.system.files import make_folder, replacing, try_lock
from modelstage.system.resources import is_memory_backed, memory_headroom, usable_cores
from modelstage.system.tasks import cancel, gather_or_cancel

_TICK = 0.1
_LATE_RANK_SECONDS = 60.0  # After this, a rank that has not begun is not coming.


@dataclass(frozen=True)
class _Piece:
    """A range of a shard, and its file."""

    stored: StoredObject
    start: int
    end: int
    path: Path


async def run_head_start(
    staged: StagedModel, options: Options, progress: Progress, *, reserved: int | None = None
) -> None:
    """Run until the buffer is no longer needed. A failure here costs time, never the start.

    A folder gets none: its weights are read in place.
    """
    folder = options.buffer_dir
    if options.head_start == 0 or staged.manifest.kind != "model" or staged.manifest.location.path:
        if folder:
            with contextlib.suppress(OSError), try_lock(folder) as abandoned:
                if abandoned:  # A killed prefetcher's pieces, which nobody else would free.
                    remove_pieces(folder, keep=set())
        return
    if not (folder and progress.state_dir and is_memory_backed(folder)):
        report = log.info if options.head_start is None else log.warning
        report(
            "head_start_off",
            why="it needs --state-dir, and a memory-backed volume there or at --head-start-dir",
        )
        return
    try:
        with volume_errors(folder):
            make_folder(folder)
            while True:  # One prefetcher for each pod; another takes over if it dies.
                with try_lock(folder) as ours:
                    if ours:
                        await _Prefetcher(staged, folder, options, progress).run(reserved)
                        return
                await asyncio.sleep(5 * _TICK)
    except Exception as error:
        log.warning("head_start_off", why=as_failure(error).problem)


class _Prefetcher:
    """The one writer of a buffer. It holds the folder's lock while it runs."""

    def __init__(self, staged: StagedModel, folder: Path, options: Options, progress: Progress) -> None:
        self._manifest = staged.manifest
        self._shards = [staged.manifest.shards[path].stored for path in staged.main_shards]
        self._order = {stored.key: number for number, stored in enumerate(self._shards)}
        self._folder = folder
        self._options = options
        self._progress = progress
        self._held: set[_Piece] = set()

    async def run(self, reserved: int | None) -> None:
        try:
            self._adopt()
            filling = asyncio.create_task(
                self._fill(buffer_size(self._folder, self._options.head_start, reserved=reserved))
            )
            try:
                await self._follow(filling)
            finally:
                await cancel(filling)
        finally:
            self._free(list(self._held))

    @property
    def _held_bytes(self) -> int:
        return sum(piece.end - piece.start for piece in self._held)

    def _pieces(self) -> Iterator[_Piece]:
        for stored in self._shards:
            for start in range(0, stored.size, PIECE):
                end = min(start + PIECE, stored.size)
                yield _Piece(stored, start, end, self._folder / piece_name(stored, start))

    def _adopt(self) -> None:
        """Keep what a dead prefetcher left of this revision."""
        found = pieces_in(self._folder)
        self._held = {piece for piece in self._pieces() if piece.path.name in found} if found else set()
        self._progress.head_start_changed(self._held_bytes)
        remove_pieces(self._folder, keep={piece.path.name for piece in self._held})

    async def _fill(self, budget: int) -> None:
        log.info("head_start", budget_bytes=budget, folder=self._folder)
        budget -= self._held_bytes if self._options.head_start else 0

        def affordable_pieces(left: int) -> Iterator[_Piece]:
            for piece in (piece for piece in self._pieces() if piece not in self._held):
                if (left := left - (piece.end - piece.start)) < 0:
                    return
                yield piece

        async def work() -> None:
            for piece in queue:
                await self._fetch(store, piece)

        queue, manifest = affordable_pieces(budget), self._manifest
        try:
            async with open_store(
                manifest.location, manifest.connection, self._options.timeout, self._progress
            ) as store:
                with volume_errors(self._folder):
                    await gather_or_cancel(work() for _ in range(min(32, max(8, 4 * usable_cores()))))
            log.info("head_start_filled", bytes=self._held_bytes)
        except Exception as error:
            log.warning("head_start_stopped", why=as_failure(error).problem)

    async def _fetch(self, store: Store, piece: _Piece) -> None:
        with replacing(piece.path) as file:
            await store.copy(piece.stored, file.write, piece.start, piece.end)
        self._held.add(piece)
        self._progress.head_start_changed(piece.end - piece.start)

    async def _follow(self, filling: "asyncio.Task[None]") -> None:
        busy_at = None
        while not (filling.done() and not self._held):
            records = self._progress.all_records()
            loads = loads_of(records)
            if not self._still_wanted(records) or (busy_at and not loads):  # The server restarted.
                return
            if loads:
                await cancel(filling)
                if busy_at is None or any(load.active for load in loads):
                    busy_at = time.monotonic()
                if len(loads) >= loads[0].local_ranks or time.monotonic() - busy_at > _LATE_RANK_SECONDS:
                    passed = min(map(self._passed, loads))
                    self._free([piece for piece in self._held if self._place(piece) <= passed])
            if (shortage := LOW_MEMORY - memory_headroom()) > 0:
                await cancel(filling)
                log.warning("head_start_shrinking", why="memory is short")
                self._free(sorted(self._held, key=self._place)[-(shortage // PIECE + 16) :])
            await asyncio.sleep(_TICK)

    def _still_wanted(self, records: dict[str, Record]) -> bool:
        status = summarise(records)
        ours = {"source": self._manifest.source, "revision": self._manifest.revision}
        return not head_start_declined(records) and ours in status.models and status.phase != "serving"

    def _place(self, piece: _Piece) -> tuple[int, int]:
        return self._order[piece.stored.key], piece.end

    def _passed(self, load: Load) -> tuple[int, int]:
        if load.active and load.position is None:
            return 0, 0
        key, offset = load.position if load.active and load.position else ("", 0)
        return self._order.get(key, len(self._order)), offset

    def _free(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            with contextlib.suppress(OSError):
                piece.path.unlink()
            self._held.discard(piece)
            self._progress.head_start_changed(piece.start - piece.end)
