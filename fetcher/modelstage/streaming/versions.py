"""Shows that the shards stay the manifest's during a load, since the streamer cannot ask for a version."""

import asyncio
from collections.abc import Iterable
from datetime import datetime

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Probe, Store, source_changed
from modelstage.system.tasks import gather_or_cancel


class Versions:
    """Each shard is probed before its first byte and after its last, once for all ranks."""

    def __init__(self, store: Store) -> None:
        self.latency = float("inf")
        """The seconds of the quickest answer."""
        self._store = store
        self._modified: dict[StoredObject, str] = {}
        self._before: dict[StoredObject, asyncio.Task[None]] = {}
        self._after: dict[StoredObject, asyncio.Task[None] | None] = {}

    async def begin(self, shards: list[StoredObject]) -> None:
        for stored in shards:
            if stored not in self._before:
                self._before[stored] = asyncio.create_task(self.probe(stored))
        await _all(self._before[stored] for stored in shards)

    def was_read(self, stored: StoredObject) -> None:
        self._after[stored] = None

    async def confirm(self, shards: Iterable[StoredObject]) -> None:
        """Those of them that were read."""
        tasks = []
        for stored in self._after.keys() & {*shards}:
            self._after[stored] = task = self._after[stored] or asyncio.create_task(self.probe(stored))
            tasks.append(task)
        await _all(tasks)

    async def look_for_changes(self) -> None:
        """Ask once about each shard, and raise only a failure that would not pass."""

        async def look_at(stored: StoredObject) -> None:
            try:
                await self.probe(stored, once=True)
            except ModelstageError as error:
                if not error.reason.transient:
                    raise

        await gather_or_cancel(map(look_at, self._before))

    async def probe(self, stored: StoredObject, *, once: bool = False) -> None:
        probe = await self._store.probe(stored, once=once)
        self.latency = min(self.latency, probe.seconds)
        # The ETag would not show a shard that was replaced and then put back.
        if self._modified.setdefault(stored, probe.modified) != probe.modified or _is_later(probe, stored):
            problem = f"{self._store.describe(stored.key)} was written during the load"
            raise source_changed(f"{problem}, or its attributes were changed.", self._store.uri(stored.key))


async def _all(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Other ranks wait for the same tasks, so one that leaves must not cancel them."""
    await asyncio.shield(asyncio.gather(*tasks))


def _is_later(probe: Probe, stored: StoredObject) -> bool:
    """A manifest has a shard's time only where its ETag may stay the same. A read gives whole seconds."""
    if not stored.modified or probe.modified == "None":
        return False
    return datetime.fromisoformat(probe.modified).timestamp() > stored.modified + 1
