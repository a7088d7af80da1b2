"""Which names there are. One listing answers for all, so unknown names cost the store next to nothing."""

import asyncio
import re
import time

from modelstage.errors import ModelstageError
from modelstage.model import limits
from modelstage.status.logs import log
from modelstage.stores.interface import Store
from modelstage.stores.location import Location

FRESH_SECONDS = 2.0
"""How long an answer of the store is relied on, for each page of it. A failure is an answer too."""
# Nothing in a name means anything in a path, a URL, a glob, a log or vLLM's lists of names in its metrics.
_NAME = re.compile(r"\w[\w.@:-]{0,127}")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


async def _list_names(store: Store, source: Location) -> tuple[frozenset[str], int]:
    """The folders directly below the source that have usable names, and how many requests that took."""
    names: set[str] = set()
    token, pages = None, 0
    while token or not pages:
        page = await store.list_page(source.prefix, token)
        names.update(folder.removeprefix(source.prefix).removesuffix("/") for folder in page.folders)
        token, pages = page.token, pages + 1
        limits.check(len(names), limits.MAX_KEYS, f"folders in {source}")
        limits.check(pages, limits.MAX_PAGES, f"listing requests for {source}")
    return frozenset(filter(is_name, names)), pages


class Catalog:
    """The last listing. A lookup repeats it only for a name that it lacks, and only once it is stale."""

    def __init__(self, source: Location) -> None:
        self._source = source
        self._names: frozenset[str] = frozenset()
        self._failure: ModelstageError | None = None
        self._fresh_until = 0.0
        self._listing = asyncio.Lock()

    def rules_out(self, name: str) -> bool:
        """Whether the name is unknown, without asking the store. Any thread may call it."""
        fresh = time.monotonic() < self._fresh_until and not self._failure
        return not is_name(name) or (fresh and name not in self._names)

    async def has(self, store: Store, name: str) -> bool:
        """In an outage, a name that was not seen before may well exist, so this raises."""
        if not is_name(name):
            return False
        if name not in self._names:
            await self.update(store)
        if name not in self._names and self._failure:
            raise self._failure.replace()  # A copy, or its traceback would grow with each request.
        return name in self._names

    async def update(self, store: Store) -> None:
        async with self._listing:
            if time.monotonic() >= self._fresh_until:
                await self._refresh(store)

    @property
    def in_outage(self) -> bool:
        return bool(self._failure and self._failure.reason.transient)

    def forget(self, name: str) -> None:
        self._names -= {name}

    async def _refresh(self, store: Store) -> None:
        try:
            self._names, pages = await _list_names(store, self._source)
            self._failure = None
        except ModelstageError as error:
            self._failure, pages = error, 1
            log.warning("adapters_unlisted", reason=error.reason.slug, message=error.message)
        self._fresh_until = time.monotonic() + FRESH_SECONDS * pages
