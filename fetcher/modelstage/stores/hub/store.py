"""A repository on the Hub as a store. Its first listing pins the commit, and nothing touches the disk."""

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.model.listing import Page, StoredObject
from modelstage.model.paths import folders_of
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.interface import GIT_BLOB, Probe, Store, StreamerAccess
from modelstage.stores.location import Location
from modelstage.stores.retry import RetryBudget, stall_window
from modelstage.system.tasks import in_stoppable_thread

try:
    from modelstage.stores.hub.diagnosis import explain
    from modelstage.stores.hub.repository import Repository
except ImportError as error:
    raise ModelstageError(
        Reason.BAD_SETTING,
        f"Reading from the Hub needs huggingface_hub: {error}.",
        "Install it: pip install 'modelstage[hub]'.",
    ) from None

T = TypeVar("T")

_THREADS = 16
_DIGEST = re.compile("[0-9a-f]{40}|(?P<sha256>[0-9a-f]{64})")


class HubStore(Store):
    """It is only read, and only by `push`. A commit never changes, so every read is of the listed version."""

    def __init__(self, location: Location, connection: Connection | None, timeout: float, progress: Progress):
        super().__init__(location, connection, timeout, progress)
        self._repository = Repository(location.bucket, stall_window(timeout))
        self._pages: dict[str, Page] = {}
        self._threads = asyncio.Semaphore(_THREADS)

    async def list_page(self, prefix: str, token: str | None = None) -> Page:
        if not self._pages:
            self._pages = _by_folder(await self._call("", lambda *_: self._repository.list_files()))
            log.info("pinned", source=f"hf://{self._repository.name}@{self._repository.commit}")
        return self._pages.get(prefix) or Page([], [])

    async def peek(self, prefix: str) -> list[str]:
        page = await self.list_page(prefix)
        return [item.key for item in page.objects] + page.folders

    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        """The sink is called in another thread. A broken body is resumed where it broke."""
        at, stop = start, stored.size if end is None else end

        def attempt(cancelled: threading.Event, budget: RetryBudget) -> None:
            nonlocal at
            if at < stop:
                for chunk in self._repository.chunks(stored, at, stop):
                    if cancelled.is_set():
                        return
                    sink(chunk)
                    at += len(chunk)
                    self._progress.fetched(len(chunk))
                    budget.renew()
            if at < stop:
                raise ConnectionError

        await self._call(stored.key, attempt)

    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        began = time.monotonic()
        await self.read(stored, 0, min(1, stored.size))
        return Probe(self._repository.commit, time.monotonic() - began)

    def published_digest(self, stored: StoredObject) -> Check:
        if not (digest := _DIGEST.fullmatch(stored.etag or "")):
            raise ModelstageError(
                Reason.STORE_REFUSED,
                f"{self._repository.endpoint} gives no digest for {self.uri(stored.key)}.",
                "Check HF_ENDPOINT, and that the token may read the repository.",
                uri=self.uri(stored.key),
            )
        return Check(0, stored.size, digest.lastgroup or GIT_BLOB, bytes.fromhex(stored.etag))

    def streamer_access(self) -> contextlib.AbstractContextManager[StreamerAccess]:
        raise NotImplementedError

    async def _call(self, key: str, attempt: Callable[[threading.Event, RetryBudget], T]) -> T:
        async with self._threads:
            budget = RetryBudget(self._timeout, self._progress)
            while True:
                try:
                    return await in_stoppable_thread(lambda cancelled: attempt(cancelled, budget))
                except Exception as error:
                    failure = explain(error, self._repository, self.uri(key).removesuffix("/"))
                await asyncio.sleep(budget.pause_after(failure))


def _by_folder(files: list[StoredObject]) -> dict[str, Page]:
    pages = {"": Page([], [])}
    for stored in files:
        parent = ""
        for folder in folders_of(stored.key):
            if folder not in pages:
                pages[folder] = Page([], [])
                pages[parent].folders.append(folder)
            parent = folder
        pages[parent].objects.append(stored)
    return pages
