"""Processes that fill the node cache, a shard each at a time. One process would stop at its core's speed."""

import asyncio
import contextlib
import functools
import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.manifest import Manifest
from modelstage.pieces.budget import LOW_MEMORY
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.shard_fill import ShardFill, fill_shard
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.stores.retry import stall_window
from modelstage.system.resources import memory_headroom, usable_cores
from modelstage.system.sizes import MIB
from modelstage.system.tasks import in_background

_MOST_WORKERS = 32
_WORKER_MEMORY = 64 * MIB


class Filled(NamedTuple):
    """What became of one shard."""

    fetched_bytes: int
    check: str | None


class FillWorkers:
    """Make it while the process has one thread: the workers are forked, and so share what it has imported."""

    def __init__(self, cache: Path, timeout: float) -> None:
        self.count = max(1, min(_MOST_WORKERS, usable_cores(), memory_headroom() // _WORKER_MEMORY - 1))
        self._cache = cache
        self._timeout = timeout
        gc.freeze()  # A collection would copy each page that it looks at.
        self._pool = ProcessPoolExecutor(self.count, multiprocessing.get_context("fork"), _begin)
        self._pool.submit(int)  # The first job forks them all.

    async def fill(self, manifest: Manifest, shard: ShardFill) -> Filled:
        """The caller holds the shard's entry, and has reserved its room."""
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


def _fill(root: Path, where: tuple[Location, Connection | None, float], shard: ShardFill) -> Filled:
    store = _store(*where)
    before = store.progress.snapshot().fetch_bytes
    cache = NodeCache(root, None, stall_window(where[-1]), keep_free=2 * LOW_MEMORY)
    with contextlib.closing(cache), volume_errors(root):
        check = _loop().run_until_complete(fill_shard(store, cache, shard))
    return Filled(store.progress.snapshot().fetch_bytes - before, check)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


@functools.cache
def _store(location: Location, connection: Connection | None, timeout: float) -> Store:
    """It stays open until the worker ends, so that the next shard finds credentials and connections."""
    return open_store(location, connection, timeout, Progress())
