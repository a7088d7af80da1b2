"""From a name to a verified copy on disk. All that can be judged from headers is, before the download."""

import asyncio
import dataclasses
import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from modelstage.errors import ModelstageError, Reason
from modelstage.model.adapter_base import BaseModel
from modelstage.model.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, parse_config
from modelstage.model.adapter_fit import check_fit
from modelstage.model.headers import Tensor, header_length, parse_header
from modelstage.model.listing import Page, StoredObject
from modelstage.proof import Proof
from modelstage.staged import StagedModel
from modelstage.staging.obtain import obtain
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import resolve_model
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.stores.retry import call_with_deadline
from modelstage.system.sizes import KIB, MIB, format_size
from modelstage.system.tasks import in_thread
from modelstage_vllm.adapters.catalog import Catalog
from modelstage_vllm.adapters.links import leads_out, refuse_links_out
from modelstage_vllm.adapters.refusals import Refusals
from modelstage_vllm.adapters.settings import AdapterSettings
from modelstage_vllm.adapters.shared_store import SharedStore
from modelstage_vllm.engine.adapter_checks import base_model

# vLLM applies a loaded adapter with one of these names to every chat message with a part of that type.
RESERVED_NAMES = frozenset(
    ("text", "image", "audio", "video", "input", "output", "prompt", "thinking", "refusal", "tool")
)
_DOWNLOADS = 4
_MAX_CONFIG_BYTES = 16 * MIB


@dataclass(frozen=True)
class Found:
    """One revision of an adapter, which fits the model as far as its headers show."""

    name: str
    request: StageRequest
    size: int
    page: Page


class Finder:
    """Use it with `async with`, on one event loop. Its failures are ModelstageErrors."""

    def __init__(self, settings: AdapterSettings) -> None:
        self._settings = settings
        self._store = SharedStore(settings)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)
        self.catalog = Catalog(settings.source)
        self.refusals = Refusals()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    async def find(self, name: str) -> Found | None:
        """None if there is no such adapter."""
        async with self._store.use() as store:
            return await self._find(store, name) if await self.catalog.has(store, name) else None

    async def stage(self, found: Found, dest: Path) -> tuple[StagedModel, Proof]:
        try:
            async with self._downloads:
                proof = await obtain(found.request, dest, Progress())
            return proof.staged, proof
        except ModelstageError as error:
            raise self.refusals.remember(found.name, found.page, error) from None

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
            if await call_with_deadline(lambda: leads_out(root / name, root), source, timeout):
                return Page([], [])
            await call_with_deadline(lambda: refuse_links_out(root / name, root), source, timeout)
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
            problem = f"{folder} has no {ADAPTER_CONFIG}, so it is no adapter."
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
        if model.plan.kind != "adapter" or model.folder != folder:
            problem = f"{folder} is a whole model, where an adapter is needed."
            raise ModelstageError(Reason.WRONG_KIND, problem, "Publish the adapter by itself.")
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
        await in_thread(lambda: check_fit(name, config, tensors, self._base, settings.max_rank))
        # Pinned, so that what is staged is what has been judged and given room.
        return Found(
            name,
            dataclasses.replace(request, policy=request.policy.pinned_to(model.revisions[0])),
            size,
            page,
        )

    @functools.cached_property
    def _base(self) -> BaseModel:
        try:
            return base_model(StagedModel.open(self._settings.model))
        except ModelstageError as error:  # vLLM has no more need of the directory, so it may be gone.
            log.warning("adapter_shapes_unchecked", message=error.problem)
            return BaseModel([], {})


async def _tensors(store: Store, stored: StoredObject) -> list[Tensor]:
    start = await store.read(stored, 0, min(stored.size, KIB))
    header = await store.read(stored, 0, header_length(start, stored.size, ADAPTER_WEIGHTS))
    return await in_thread(lambda: parse_header(header, stored.size, ADAPTER_WEIGHTS))
