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
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.integrity.checks import Check, FileTally
from modelstage.integrity.evidence import Evidence
from modelstage.model.listing import StoredObject
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.folder import Claim, State, Writer
from modelstage.pieces.layout import Piece
from modelstage.pieces.outage import forget_checksum, keep_checksum, kept_checksum
from modelstage.pieces.window import LOW_MEMORY
from modelstage.staged import Manifest
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.stores.location import Connection, Location
from modelstage.stores.retry import note_retry, stall_window
from modelstage.system.resources import memory_headroom, usable_cores
from modelstage.system.sizes import MIB
from modelstage.system.tasks import cancel, in_background

_MOST_WORKERS = 32
_WORKER_MEMORY = 64 * MIB
# A request costs as much processor time as some megabytes do, so neighbouring pieces share one.
_REQUEST_BYTES = 64 * MIB
_REQUEST_PIECES = 24  # Each is an open file.
_REQUESTS = 8  # S3 gives a connection about 90 MB/s, and a core takes about ten times that.
_KEEP_SECONDS = 0.25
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
        self._pool = ProcessPoolExecutor(self.count, multiprocessing.get_context("fork"), _begin)
        self._pool.submit(int)  # The first job forks them all.

    async def fill(self, manifest: Manifest, shard: ShardFill) -> tuple[int, str | None]:
        """Returns the bytes fetched, and what verified the shard. The caller has reserved its room."""
        store = manifest.location, manifest.connection, self._timeout
        try:
            return await asyncio.wrap_future(self._pool.submit(_fill, self._cache, store, shard))
        except BrokenProcessPool:
            raise ModelstageError(
                Reason.MEMORY_TOO_SMALL,
                "A process that was filling the node cache was killed, most often for lack of memory.",
                "Raise the memory limit, which a cache on a tmpfs counts against, and run this again.",
            ) from None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _begin() -> None:
    """A worker ends with its parent, and not before: a terminal's Ctrl-C reaches them all."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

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
        first = shard.pieces[0]
        if crc := kept_checksum(cache, first) if shard.offline else (await store.checksum(shard.stored)).crc:
            keep_checksum(cache, first, crc)
            checks = [crc]
    end = shard.pieces[-1].end if shard.pieces else len(shard.header)
    checks = [check for check in checks if check.end <= end]
    failures: list[Check] = []
    while failed := await _fill_once(store, cache, shard, checks):
        if not await store.stands_by(shard.stored, failed):
            forget_checksum(cache, shard.pieces[0], failed)
            return None
        for piece in shard.pieces:
            if piece.end > failed.start:  # Only the first failure is known, and more may follow it.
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


async def _fill_once(store: Store, cache: NodeCache, shard: ShardFill, checks: list[Check]) -> Check | None:
    """Pieces are read back in order, a few requests behind the front, while they are still in memory."""
    tally = FileTally(checks)
    tally.update(shard.header)
    started = ((run, asyncio.create_task(_fetch(store, cache, run))) for run in _runs(shard.pieces))
    under_way = collections.deque(itertools.islice(started, _REQUESTS))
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


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    run: list[Piece] = []
    for piece in pieces:
        if run and (piece.end - run[0].offset > _REQUEST_BYTES or len(run) == _REQUEST_PIECES):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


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


async def _fetch(store: Store, cache: NodeCache, run: list[Piece]) -> set[Piece]:
    """Those that nobody has written or claimed. Returns them."""
    left, written = iter(run), set[Piece]()
    while len(written) < len(run):
        with contextlib.ExitStack() as cleanup:
            claims: list[Claim] = []
            for piece in left:
                if cache.look(piece) is State.MISSING and (claim := cache.claim(piece)):
                    claims.append(cleanup.enter_context(contextlib.closing(claim)))
                elif claims:
                    break
            if not claims:
                break
            if cache.is_in_memory and not cache.keeps_up():
                raise OSError(errno.ENOSPC, "it is in memory, and this container has no more")
            await _copy(store, collections.deque(claims))
            written.update(claim.piece for claim in claims)
    return written


async def _copy(store: Store, claims: collections.deque[Claim]) -> None:
    """One request for these neighbours."""
    first, kept_at = claims[0].piece, time.monotonic()
    at = first.offset

    def write(chunk: bytes) -> None:
        nonlocal at, kept_at
        data = memoryview(chunk)
        while data:
            size = min(len(data), claims[0].piece.end - at)
            claims[0].write(data[:size])
            at, data = at + size, data[size:]
            if at == claims[0].piece.end:
                claims.popleft().seal(Writer.PREFETCHER)
        if time.monotonic() - kept_at > _KEEP_SECONDS:
            kept_at = time.monotonic()
            for claim in claims:
                claim.keep()

    await store.copy(first.stored, write, at, claims[-1].piece.end)
