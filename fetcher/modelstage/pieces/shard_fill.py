"""Fills the node cache shard by shard, and holds what is then there to the model's evidence.

Each shard goes to a worker process, because one process would stop at its core's speed.
"""

import asyncio
import collections
import contextlib
import errno
import functools
import gc
import itertools
import math
import multiprocessing
import operator
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.integrity.checks import Check, FileTally, first_failed
from modelstage.integrity.evidence import Evidence
from modelstage.model.listing import StoredObject
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.filler import REQUESTS, fill_run, runs_of
from modelstage.pieces.folder import State
from modelstage.pieces.layout import Piece
from modelstage.pieces.outage import forget_checksum, store_checksum
from modelstage.staged import Manifest
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.stores.location import Connection, Location
from modelstage.stores.retry import note_retry, silence_limit, stall_window
from modelstage.system.resources import LOW_MEMORY, memory_headroom, usable_cores
from modelstage.system.sizes import MIB
from modelstage.system.tasks import cancel, in_background

_MOST_WORKERS = 32
_WORKER_MEMORY = 64 * MIB
_REQUEST_BYTES = 64 * MIB
_BEAT_SECONDS = 0.5
_ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class ShardFill:
    """It is small enough to send to another process."""

    path: str
    stored: StoredObject
    header: bytes
    pieces: list[Piece]
    """All of them, or the first that there is room for."""
    checks: list[Check]
    evidence: Evidence
    """Only to word a mismatch."""
    offline: bool
    wants_checksum: bool
    """Whether the store's checksum is wanted, for lack of other checks."""


class FillWorkers:
    """Make it while the process has one thread: the workers are forked, and so share what it has imported."""

    def __init__(self, cache: Path, timeout: float) -> None:
        self.count = max(1, min(_MOST_WORKERS, usable_cores(), memory_headroom() // _WORKER_MEMORY - 1))
        self._cache = cache
        self._timeout = timeout
        gc.freeze()  # A collection would copy each page that it looks at.
        forks = multiprocessing.get_context("fork")
        self._beats = forks.RawArray("Q", self.count)
        self._pool = ProcessPoolExecutor(self.count, forks, _begin, (self._beats, forks.Value("i")))
        self._pool.submit(int)  # The first job forks them all.

    async def fill(self, manifest: Manifest, shard: ShardFill) -> tuple[int, str | None]:
        """Returns the bytes fetched, and what verified the shard. The caller has reserved its room."""
        store = manifest.location, manifest.connection, self._timeout
        try:
            job = asyncio.wrap_future(self._pool.submit(_fill, self._cache, store, shard))
            while True:
                before, limit = list(self._beats), silence_limit(self._timeout)
                for _ in range(math.ceil(limit)):  # In steps, since we may have been paused ourselves.
                    if (await asyncio.wait([job], timeout=1))[0]:
                        return job.result()
                if any(map(operator.eq, before, self._beats)):
                    job.cancel()
                    raise ModelstageError(
                        Reason.STORE_STALLED,
                        f"A process that fills the node cache has been frozen for {limit:.0f} s.",
                        "Check the node's memory pressure, and run this again.",
                    )
        except BrokenProcessPool:
            raise ModelstageError(
                Reason.MEMORY_TOO_SMALL,
                "A process that was filling the node cache was killed, most often for lack of memory.",
                "Raise the memory limit, which a cache on a tmpfs counts against, and run this again.",
            ) from None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in multiprocessing.active_children():
            worker.kill()  # One that is frozen would not end by itself.


def _begin(beats: Any, started: Any) -> None:
    """A worker shows that it lives. It ends with its parent, and not by a Ctrl-C, which reaches them all."""

    def end_with_parent() -> None:
        while (parent := multiprocessing.parent_process()) and parent.is_alive():
            beats[number] += 1
            parent.join(_BEAT_SECONDS)
        os._exit(1)

    with started.get_lock():
        number, started.value = started.value, started.value + 1
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    in_background(end_with_parent)


def _fill(root: Path, where: tuple[Any, ...], shard: ShardFill) -> tuple[int, str | None]:
    """Runs in a worker. `where` has the arguments of `_store`."""
    store = _store(*where)
    before = store.progress.snapshot().fetch_bytes
    cache = NodeCache(root, None, stall_window(where[-1]), keep_free=2 * LOW_MEMORY)
    with contextlib.closing(cache), volume_errors(root):
        check = _loop().run_until_complete(fill_shard(store, cache, shard))
    return store.progress.snapshot().fetch_bytes - before, check


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


@functools.cache
def _store(location: Location, connection: Connection | None, timeout: float) -> Store:
    """It stays open until the worker ends, so that the next shard finds credentials and connections."""
    return open_store(location, connection, timeout, Progress())


async def fill_shard(store: Store, cache: NodeCache, shard: ShardFill) -> str | None:
    """Returns what has verified all of it. Room must be reserved. Raises OSError if a write fails."""
    checks = shard.checks
    if shard.wants_checksum and shard.pieces:
        crc = await store_checksum(store, cache, shard.pieces[0], shard.offline)
        checks = [crc] if crc else checks
    end = shard.pieces[-1].end if shard.pieces else len(shard.header)
    checks = [check for check in checks if check.end <= end]
    failures: list[Check] = []
    while failed := await _fill_once(store, cache, shard, checks):
        if not await store.stands_by(shard.stored, failed):
            forget_checksum(cache, shard.pieces[0], failed)
            return None
        for piece in shard.pieces:
            # Only the first failure is known, and more may follow it.
            if piece.end > failed.start and not _passes_alone(cache, piece):
                cache.discard(piece)
        key, twice = shard.stored.key, failed in failures
        error = shard.evidence.mismatch(
            store.describe(key), failed, uri=store.uri(key), path=shard.path, twice=twice
        )
        if twice or len(failures) + 1 == _ATTEMPTS:
            raise error
        failures.append(failed)
        note_retry(error, store.progress)
    return (shard.evidence.method or checks[0].algorithm) if checks and end == shard.stored.size else None


def _passes_alone(cache: NodeCache, piece: Piece) -> bool:
    with contextlib.suppress(OSError):
        return bool(piece.checks) and not first_failed(piece.checks, [cache.read(piece)], piece.offset)
    return False


async def _fill_once(store: Store, cache: NodeCache, shard: ShardFill, checks: list[Check]) -> Check | None:
    """Pieces are read back in order, a few requests behind the front, while they are still in memory."""
    tally = FileTally(checks)
    tally.update(shard.header)
    runs = runs_of(shard.pieces, _REQUEST_BYTES)
    started = ((run, asyncio.create_task(_fetch(store, cache, run))) for run in runs)
    under_way = collections.deque(itertools.islice(started, REQUESTS))
    try:
        while under_way:
            run, task = under_way[0]
            written = await task
            under_way.popleft()
            under_way.extend(itertools.islice(started, 1))
            for piece in run:
                if checks or piece not in written:
                    tally.update(await _read(store, cache, piece))
    finally:
        await asyncio.gather(*(cancel(task) for _, task in under_way))
    return tally.failed()


async def _read(store: Store, cache: NodeCache, piece: Piece) -> bytes:
    """Wait for another writer, and take over from one that has died or has left damage."""
    for attempt in itertools.count():
        while cache.look(piece) is State.CLAIMED:
            await asyncio.sleep(0.02)
        try:
            return cache.read(piece)
        except OSError:
            if attempt == _ATTEMPTS:
                raise
        await _fetch(store, cache, [piece])
    raise AssertionError


async def _fetch(store: Store, cache: NodeCache, run: list[Piece]) -> list[Piece]:
    if cache.is_in_memory and not cache.keeps_up() and not all(map(cache.has, run)):
        raise OSError(errno.ENOSPC, "it is in memory, and this container has no more")
    written: list[Piece] = []
    await fill_run(store, cache, run, written.append)
    return written
