"""The file system as a store. Each call runs in a thread, since a network volume can hang."""

import asyncio
import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from modelstage.errors import ModelstageError, volume_errors
from modelstage.model import limits
from modelstage.model.listing import Page, StoredObject
from modelstage.stores.folder import files
from modelstage.stores.folder.diagnosis import explain_os_error
from modelstage.stores.interface import KeyTaken, Probe, Store, StreamerAccess, source_changed
from modelstage.stores.retry import RetryBudget, call_with_deadline
from modelstage.system.files import make_folder, replacing, write_whole
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel, in_thread

T = TypeVar("T")

_THREADS = 16
_BATCH = 16  # Files to look at in one call. On a network volume, each is a round trip.
_CHUNK = 2 * MIB
_PEEK_NAMES = 1000


class FolderStore(Store):
    """Only `write` and `put` change anything, and only `seal` does that to a model's source."""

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
        stop = stored.size if end is None else min(end, stored.size)
        while True:  # At least once: a broken link is listed as empty, and only opening it shows the fault.
            buffer = bytearray(max(0, min(stop - start, _CHUNK)))
            await self.read_into(stored, memoryview(buffer), start)
            sink(buffer)  # type: ignore[arg-type]  # To make bytes of it would copy it.
            if (start := start + len(buffer)) >= stop:
                return

    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        began = time.monotonic()
        changed = await self._read(stored, memoryview(bytearray(min(1, stored.size))), 0, once=once)
        return Probe(str(changed), time.monotonic() - began)

    async def write(self, key: str, path: Path) -> None:
        def copy_to(target: Path) -> None:
            with volume_errors(target.parent):
                make_folder(target.parent)
                with path.open("rb") as source, replacing(target) as file:
                    shutil.copyfileobj(source, file)

        await in_thread(lambda: copy_to(Path("/", key)))

    async def put(self, key: str, data: memoryview, *, replace: bool = False) -> None:
        def write(target: Path) -> None:
            if not replace and os.path.lexists(target):
                raise KeyTaken
            with volume_errors(target.parent):
                make_folder(target.parent)
                write_whole(target, bytes(data), durable=True)

        await in_thread(lambda: write(Path("/", key)))

    async def check_writable(self, key: str) -> None:
        def try_in(folder: Path) -> None:
            with volume_errors(folder):
                try:
                    tempfile.TemporaryFile(dir=folder).close()
                except OSError as error:  # It would name the temporary file.
                    raise OSError(error.errno, error.strerror, f"/{key}") from None

        await in_thread(lambda: try_in(Path("/", key).parent))

    async def read_into(self, stored: StoredObject, buffer: memoryview, start: int) -> None:
        await self._read(stored, buffer, start)
        self._progress.fetched(len(buffer))

    async def _read(self, stored: StoredObject, buffer: memoryview, start: int, *, once: bool = False) -> int:
        """Returns the file's change time."""
        read = functools.partial(files.read_into, stored.key, buffer, start)
        count, found, changed = await self._call(stored.key, read, once=once)
        if found != stored or count != len(buffer):
            problem = f"/{stored.key} was written or replaced since it was listed."
            raise source_changed(problem, self.uri(stored.key))
        return changed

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
