"""From a name to a verified copy on disk. All that can be judged from headers is, before the download.

The store's answers are remembered, so a client that insists on a wrong name costs it next to nothing.
"""

import asyncio
import contextlib
import dataclasses
import functools
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.adapter_fit import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BaseModel,
    check_fit,
    check_not_empty,
    parse_config,
)
from modelstage.model.headers import Tensor, header_length, parse_header
from modelstage.model.listing import Page, StoredObject
from modelstage.proof import Proof
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import resolve_model
from modelstage.staging.stage import obtain
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.stores.retry import call_with_deadline
from modelstage.system.sizes import KIB, MIB, format_size
from modelstage.system.tasks import in_background, in_thread
from modelstage_vllm.adapters.settings import AdapterSettings
from modelstage_vllm.engine.adapter_checks import base_model, check_adapter

FRESH_SECONDS = 2.0
"""How long an answer of the store is relied on, for each page of it. A failure is an answer too."""
# Nothing in a name means anything in a path, a URL, a glob, a log or vLLM's lists of names in its metrics.
_NAME = re.compile(r"\w[\w.@:-]{0,127}")
KEPT_SECONDS = 60.0
"""How long a refusal holds while the folder stays the same. Bytes may have been damaged only on their way."""
_UNSETTLED = (Reason.SOURCE_CHANGED, Reason.REVISION_MISMATCH, Reason.UPLOAD_UNFINISHED)
# vLLM applies a loaded adapter with one of these names to every chat message with a part of that type.
RESERVED_NAMES = frozenset(
    ("text", "image", "audio", "video", "input", "output", "prompt", "thinking", "refusal", "tool")
)
_DOWNLOADS = 4
_STORE_LIFETIME = 600.0
_MAX_CONFIG_BYTES = 16 * MIB


class Catalog:
    """Which names there are. The listing is repeated only for a name that it lacks, and once it is stale."""

    def __init__(self, source: Location) -> None:
        self._source = source
        self._names: frozenset[str] = frozenset()
        self._failure: ModelstageError | None = None
        self._fresh_until = 0.0
        self._listing = asyncio.Lock()

    def rules_out(self, name: str) -> bool:
        """Whether the name is unknown, without asking the store. Any thread may call it."""
        fresh = time.monotonic() < self._fresh_until and not self._failure
        return not _NAME.fullmatch(name) or (fresh and name not in self._names)

    async def has(self, store: Store, name: str) -> bool:
        """In an outage, a name that was not seen before may well exist, so this raises."""
        if not _NAME.fullmatch(name):
            return False
        if name not in self._names:
            await self.update(store)
        if name not in self._names and self._failure:
            raise self._failure.replace()  # A copy, or its traceback would grow with each request.
        return name in self._names

    async def update(self, store: Store) -> None:
        async with self._listing:
            if time.monotonic() < self._fresh_until:
                return
            try:
                self._names, pages = await self._list(store)
                self._failure = None
            except ModelstageError as error:
                self._failure, pages = error, 1
                log.warning("adapters_unlisted", reason=error.reason.slug, message=error.message)
            self._fresh_until = time.monotonic() + FRESH_SECONDS * pages

    @property
    def in_outage(self) -> bool:
        return bool(self._failure and self._failure.reason.transient)

    def forget(self, name: str) -> None:
        self._names -= {name}

    async def _list(self, store: Store) -> tuple[frozenset[str], int]:
        """The folders directly below the source that have usable names, and how many requests that took."""
        source, names = self._source, set[str]()
        token, pages = None, 0
        while token or not pages:
            page = await store.list_page(source.prefix, token)
            names.update(folder.removeprefix(source.prefix).removesuffix("/") for folder in page.folders)
            token, pages = page.token, pages + 1
            limits.check(len(names), limits.MAX_KEYS, f"folders in {source}")
            limits.check(pages, limits.MAX_PAGES, f"listing requests for {source}")
        return frozenset(filter(_NAME.fullmatch, names)), pages


def is_refusal(error: ModelstageError) -> bool:
    """Whether the adapter itself is at fault, rather than the store, the disk or the moment."""
    return error.reason.about_the_model and error.reason not in _UNSETTLED


@dataclass
class _Outcome:
    """An error, the files that it was about, when it arose, and when they were last seen unchanged."""

    error: ModelstageError
    page: Page | None
    at: float
    confirmed: float


class Refusals:
    """Why each adapter could not be had. Only listed names come here, so clients cannot make it grow."""

    def __init__(self) -> None:
        self._outcomes: dict[str, _Outcome] = {}

    @contextlib.contextmanager
    def noting(self, name: str, page: Page | None) -> Iterator[None]:
        """Logs and remembers a failure of the block. `page` is the folder's listing, where there is one."""
        try:
            yield
        except ModelstageError as error:
            refused, now = is_refusal(error), time.monotonic()
            event = "adapter_refused" if refused else "adapter_failed"
            log.warning(event, adapter=name, reason=error.reason.slug, message=error.message)
            recent = {key: old for key, old in self._outcomes.items() if now - old.at < KEPT_SECONDS}
            # A new dict, as two threads come here. A copy of the error, whose traceback holds the headers.
            self._outcomes = recent | {name: _Outcome(error.replace(), page if refused else None, now, now)}
            raise

    def repeat(self, name: str, page: Page | None = None) -> None:
        """Raises the last error if it is fresh, or if it is a refusal of the very files in `page`."""
        if not (last := self._outcomes.get(name)):
            return
        now = time.monotonic()
        if page and page == last.page and now - last.at < KEPT_SECONDS:
            last.confirmed = now
        if now - last.confirmed < FRESH_SECONDS:
            raise last.error.replace()


@dataclass(frozen=True)
class Found:
    """One revision of an adapter, which fits the model as far as its headers show."""

    name: str
    request: StageRequest
    size: int
    page: Page


class SharedStore:
    """One for all lookups. It is reopened at times, as it keeps a client for each renewal of credentials."""

    def __init__(self, settings: AdapterSettings, lifetime: float = _STORE_LIFETIME) -> None:
        self._settings, self._lifetime = settings, lifetime
        self._store: Store | None = None
        self._opened = 0.0
        self._users = 0

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Store]:
        if not self._users and time.monotonic() - self._opened > self._lifetime:
            await self.close()
        if not self._store:
            # The Progress is thrown away: a lookup is no part of the start, and cannot fail the server.
            settings, self._opened = self._settings, time.monotonic()
            self._store = open_store(settings.source, settings.connection, settings.timeout, Progress())
            await self._store.__aenter__()
        self._users += 1
        try:
            yield self._store
        finally:
            self._users -= 1

    async def close(self) -> None:
        store, self._store = self._store, None
        if store:
            await store.__aexit__()


class Finder:
    """Use it with `async with`, on one event loop. Its failures are ModelstageErrors."""

    def __init__(self, settings: AdapterSettings) -> None:
        self._settings = settings
        self._store = SharedStore(settings)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)
        self.catalog = Catalog(settings.source)
        self.refusals = Refusals()

    async def __aenter__(self) -> Self:
        in_background(lambda: self.base)  # vLLM has no more need of the model's directory, so it may change.
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    async def find(self, name: str) -> Found | None:
        """None if there is no such adapter."""
        async with self._store.use() as store:
            if not await self.catalog.has(store, name):
                return None
            self.refusals.repeat(name)
            with self.refusals.noting(name, None):
                page = await self._list(store, name)
            if not page.objects:
                self.catalog.forget(name)
                return None
            self.refusals.repeat(name, page)
            with self.refusals.noting(name, page):
                return await self._examine(store, name, page)

    async def stage(self, found: Found, dest: Path) -> Proof:
        with self.refusals.noting(found.name, found.page):
            async with self._downloads:
                proof = await obtain(found.request, dest, Progress())
                await in_thread(lambda: check_adapter(found.name, dest, self.base, self._settings.max_rank))
        return proof

    async def change_of(self, found: Found) -> Literal["replaced", "deleted"] | None:
        """Only an answer of the store is a change. An outage or a refused credential is none."""
        try:
            async with self._store.use() as store:
                page = found.page if self.catalog.in_outage else await self._list(store, found.name)
        except ModelstageError as error:
            return "replaced" if is_refusal(error) else None
        # Some gateways give every file the same ETag.
        now, then = ([(item, item.modified) for item in each.objects] for each in (page, found.page))
        return None if now == then else "replaced" if now else "deleted"

    async def update_catalog(self) -> None:
        with contextlib.suppress(ModelstageError):  # The next lookup reports a store that does not open.
            async with self._store.use() as store:
                await self.catalog.update(store)

    async def _list(self, store: Store, name: str) -> Page:
        source, timeout = self._settings.source, self._settings.timeout
        if root := source.path:
            if await call_with_deadline(lambda: _leads_out(root / name, root), source, timeout):
                return Page([], [])
            await call_with_deadline(lambda: _refuse_links_out(root / name, root), source, timeout)
        page = await store.list_page(f"{source.prefix}{name}/")
        # Consoles leave a marker for each folder, and the token may differ between equal listings.
        return Page([item for item in page.objects if not item.key.endswith("/")], page.folders)

    async def _examine(self, store: Store, name: str, page: Page) -> Found:
        settings = self._settings
        folder = settings.source.at(f"{settings.source.prefix}{name}/")
        if name in RESERVED_NAMES:
            problem = f"vLLM would apply an adapter named {name!r} to chat requests for the base model too."
            raise ModelstageError(Reason.KEY_UNSAFE, problem, "Publish it under another name.")
        # With this file, staging takes the folder itself, and looks for no model below or beside it.
        if not any(item.key == folder.prefix + ADAPTER_CONFIG for item in page.objects):
            problem = f"The folder {name!r} has no {ADAPTER_CONFIG}, so it is no adapter."
            remedy = "Put the adapter's files directly in it, or finish its upload."
            raise ModelstageError(Reason.FILE_MISSING, problem, remedy)
        request = StageRequest(
            source=folder,
            connection=store.connection,
            timeout=settings.timeout,
            max_staged_size=sys.maxsize,
            role="adapter",
            policy=settings.policy,
        )
        model = await resolve_model(store, request)
        files, size = model.plan.files, model.plan.staged_bytes
        if size > settings.size:
            raise ModelstageError(
                Reason.LIMIT_EXCEEDED,
                f"The adapter {name!r} has {format_size(size)}, "
                f"and the limit for all adapters is {format_size(settings.size)}.",
                "Raise --adapters-size.",
            )
        stored = files[ADAPTER_CONFIG]
        config = parse_config(await store.read(stored, 0, min(stored.size, _MAX_CONFIG_BYTES)))
        tensors = await _tensors(store, files[ADAPTER_WEIGHTS]) if ADAPTER_WEIGHTS in files else []
        await in_thread(lambda: check_fit(name, config, tensors, self.base, settings.max_rank))
        # Pinned, so that what is staged is what has been judged and given room.
        pinned = dataclasses.replace(request, policy=request.policy.pinned_to(model.revisions[0]))
        return Found(name, pinned, size, page)

    @functools.cached_property
    def base(self) -> BaseModel:
        try:
            return base_model(StagedModel.open(self._settings.model), self._settings.arguments)
        except ModelstageError as error:
            problem = f"No adapter can be checked against the model: {error.problem}"
            raise ModelstageError(Reason.VLLM_FAILED, problem, "Restart the server.") from None


async def _tensors(store: Store, stored: StoredObject) -> list[Tensor]:
    start = await store.read(stored, 0, min(stored.size, KIB))
    header = await store.read(stored, 0, header_length(start, stored.size, ADAPTER_WEIGHTS))
    tensors = await in_thread(lambda: parse_header(header, stored.size, ADAPTER_WEIGHTS))
    check_not_empty(tensors, ADAPTER_WEIGHTS)
    return tensors


def _leads_out(path: Path, root: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))


def _refuse_links_out(adapter: Path, root: Path) -> None:
    """Links within the root are fine: an alias such as `sql -> sql-v2`, or those that the kubelet makes."""
    seen: set[str] = set()
    for folder, folders, files in os.walk(adapter, followlinks=True):
        for path in (Path(folder, name) for name in (*folders, *files)):
            if path.is_symlink() and _leads_out(path, root):
                problem = f"{path.relative_to(adapter)} is a link that leads out of the adapters' folder."
                raise ModelstageError(Reason.KEY_UNSAFE, problem, "Put the file itself there.")
        seen.add(os.path.realpath(folder))
        limits.check(len(seen), limits.MAX_KEYS, f"folders in {adapter.name}")
        folders[:] = [name for name in folders if os.path.realpath(os.path.join(folder, name)) not in seen]
