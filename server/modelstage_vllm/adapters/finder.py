"""From a name to a verified copy on disk. All that can be judged from headers is, before the download."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.adapter_base import BaseModel
from modelstage.model.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_not_empty, parse_config
from modelstage.model.adapter_fit import check_fit
from modelstage.model.headers import Tensor, header_length, parse_header
from modelstage.model.listing import Page, StoredObject
from modelstage.proof import Proof
from modelstage.staged import StagedModel
from modelstage.staging.obtain import obtain
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import resolve_model
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.stores.retry import call_with_deadline
from modelstage.system.sizes import KIB, MIB, format_size
from modelstage.system.tasks import in_background, in_thread
from modelstage_vllm.adapters.catalog import Catalog
from modelstage_vllm.adapters.refusals import Refusals, is_refusal
from modelstage_vllm.adapters.settings import AdapterSettings
from modelstage_vllm.engine.adapter_checks import base_model, check_adapter

# vLLM applies a loaded adapter with one of these names to every chat message with a part of that type.
RESERVED_NAMES = frozenset(
    ("text", "image", "audio", "video", "input", "output", "prompt", "thinking", "refusal", "tool")
)
_DOWNLOADS = 4
_STORE_LIFETIME = 600.0
_MAX_CONFIG_BYTES = 16 * MIB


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
            return await self._find(store, name) if await self.catalog.has(store, name) else None

    async def stage(self, found: Found, dest: Path) -> Proof:
        try:
            async with self._downloads:
                proof = await obtain(found.request, dest, Progress())
                await in_thread(lambda: check_adapter(found.name, dest, self.base, self._settings.max_rank))
            return proof
        except ModelstageError as error:
            raise self.refusals.remember(found.name, found.page, error) from None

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

    async def _find(self, store: Store, name: str) -> Found | None:
        self.refusals.repeat(name)
        try:
            page = await self._list(store, name)
        except ModelstageError as error:
            raise self.refusals.remember(name, None, error) from None
        if not page.objects:
            self.catalog.forget(name)
            return None
        self.refusals.repeat(name, page)
        try:
            return await self._examine(store, name, page)
        except ModelstageError as error:
            raise self.refusals.remember(name, page, error) from None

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
            raise ModelstageError(
                Reason.FILE_MISSING, problem, "Put the adapter's files directly in it, or finish its upload."
            )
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
                raise ModelstageError(
                    Reason.KEY_UNSAFE,
                    f"{path.relative_to(adapter)} is a link that leads out of the adapters' folder.",
                    "Put the file itself there.",
                )
        seen.add(os.path.realpath(folder))
        limits.check(len(seen), limits.MAX_KEYS, f"folders in {adapter.name}")
        folders[:] = [name for name in folders if os.path.realpath(os.path.join(folder, name)) not in seen]
