"""The file system as a store. Each call runs in a thread, since a network volume can hang."""

import asyncio
import contextlib
import functools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from modelstage.errors import ModelstageError, volume_errors
from modelstage.model import limits
from modelstage.model.listing import Page, StoredObject
from modelstage.stores.folder import files
from modelstage.stores.folder.diagnosis import explain_os_error
from modelstage.stores.interface import Probe, Store, StreamerAccess, source_changed
from modelstage.stores.retry import RetryBudget, call_with_deadline
from modelstage.system.files import make_folder, replacing
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel, in_thread

T = TypeVar("T")

_THREADS = 16
_BATCH = 16  # Files to look at in one call. On a network volume, each is a round trip.
_CHUNK = 2 * MIB
_PEEK_NAMES = 1000


class FolderStore(Store):
    """Only `write` changes anything, and a model's source never gets that call."""

    def streamer_access(self) -> contextlib.AbstractContextManager[StreamerAccess]:
        return contextlib.nullcontext(StreamerAccess("/"))

    async def list_page(self, prefix: str, token: str | None = None) -> Page:
        def keys_in_folder() -> list[str]:
            keys = [prefix + name for name in files.names_in(prefix)]
            if prefix != self._location.prefix:
                files.refuse_loop(prefix)
            return keys

        keys = await self._call(prefix, keys_in_folder)
        limits.check(len(keys), limits.MAX_KEYS, f"files in /{prefix}")
        pages = await gather_or_cancel(
            self._call(prefix, functools.partial(files.page_of, keys[first : first + _BATCH]))
            for first in range(0, len(keys), _BATCH)
        )
        return Page([item for p in pages for item in p.objects], [name for p in pages for name in p.folders])

    async def peek(self, prefix: str) -> list[str]:
        def entries() -> list[str]:
            keys = (prefix + name for name in files.names_in(prefix)[:_PEEK_NAMES])
            return [
                f"{key}/" if os.path.isdir(f"/{key}") else key for key in keys if os.path.exists(f"/{key}")
            ]

        return await self._call(prefix, entries, once=True)

    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        stop = stored.size if end is None else end
        while True:  # At least once: a broken link is listed as empty, and only opening it shows the fault.
            data, _ = await self._read(stored, start, max(0, min(stop - start, _CHUNK)))
            sink(data)
            self._progress.fetched(len(data))
            if (start := start + len(data)) >= stop:
                return

    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        began = time.monotonic()
        _, changed = await self._read(stored, 0, min(1, stored.size), once=once)
        return Probe(str(changed), time.monotonic() - began)

    async def write(self, key: str, path: Path) -> None:
        def write_whole(target: Path) -> None:
            with volume_errors(target.parent):
                make_folder(target.parent)
                with path.open("rb") as source, replacing(target) as file:
                    shutil.copyfileobj(source, file)

        await in_thread(lambda: write_whole(Path("/", key)))

    async def _read(
        self, stored: StoredObject, start: int, count: int, *, once: bool = False
    ) -> tuple[bytes, int]:
        data, found, changed = await self._call(
            stored.key, lambda: files.read_range(stored.key, start, count), once=once
        )
        if found != stored or (count and not data):
            raise source_changed(
                f"/{stored.key} was written or replaced since it was listed.", self.uri(stored.key)
            )
        return data, changed

    @functools.cached_property
    def _threads(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_THREADS)

    async def _call(self, key: str, function: Callable[[], T], *, once: bool = False) -> T:
        def attempt() -> T:
            try:
                return function()
            except OSError as error:
                raise explain_os_error(error, self._location, key) from None

        async with self._threads:
            budget = RetryBudget(self._timeout, self._progress)
            while True:
                try:
                    return await call_with_deadline(attempt, self._location, self._timeout)
                except ModelstageError as error:
                    if once:
                        raise
                    await asyncio.sleep(budget.pause_after(error))
