"""Checks that the shards are the manifest's, which the streamer cannot."""

from concurrent.futures import Future
from datetime import datetime

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Probe, Store, source_changed
from modelstage.system.tasks import BackgroundLoop, gather_or_cancel


class VersionCheck:
    """Asks the store for as long as one stream lasts, on the loop that keeps its client."""

    def __init__(self, store: Store, loop: BackgroundLoop, shards: list[StoredObject]) -> None:
        self._store = store
        self._shards = shards
        self._modified: dict[StoredObject, str] = {}
        self._loop = loop

    def begin(self) -> float:
        """Check every shard before the first byte. Returns the store's latency."""
        latency = self.confirm()
        return min(latency, self.ask(self._shards[:1]).result())  # Again, alone and on a warm connection.

    def confirm(self) -> float:
        return self.ask(self._shards).result()

    def look_for_changes(self) -> None:
        """Ask once about each shard, and raise only a failure that would not pass."""
        self._loop.submit(gather_or_cancel(map(self._look_at, self._shards))).result()

    def ask(self, shards: list[StoredObject], *, once: bool = False) -> Future[float]:
        """Without waiting. The result is the quickest answer's seconds."""
        return self._loop.submit(self._ask(shards, once))

    async def _look_at(self, stored: StoredObject) -> None:
        try:
            await self._ask([stored], once=True)
        except ModelstageError as error:
            if not error.reason.transient:
                raise

    async def _ask(self, shards: list[StoredObject], once: bool) -> float:
        probes = await gather_or_cancel(self._store.probe(stored, once=once) for stored in shards)
        for stored, probe in zip(shards, probes, strict=True):
            # The ETag would not show a shard that was replaced and then put back.
            if self._modified.setdefault(stored, probe.modified) != probe.modified or _is_later(
                probe, stored
            ):
                problem = f"{self._store.describe(stored.key)} was written during the load"
                raise source_changed(
                    f"{problem}, or its attributes were changed.", self._store.uri(stored.key)
                )
        return min(probe.seconds for probe in probes)


def _is_later(probe: Probe, stored: StoredObject) -> bool:
    """A manifest has a shard's time only where its ETag may stay the same. A read gives whole seconds."""
    if not stored.modified or probe.modified == "None":
        return False
    return datetime.fromisoformat(probe.modified).timestamp() > stored.modified + 1
