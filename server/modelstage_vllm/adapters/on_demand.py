"""The life of an adapter in the API server: found, given room, staged, tried, listed by vLLM, and evicted."""

import asyncio
import itertools
import shutil
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, TypeVar

from fastapi import HTTPException
from vllm.exceptions import GracefulHTTPError

from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.model.adapter_fit import incompatible
from modelstage.proof import Proof, report_small_files
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.system.tasks import BackgroundLoop, cancel, in_thread
from modelstage_vllm.adapters.api_server import ApiServer, Usage
from modelstage_vllm.adapters.finder import Finder, Found, is_refusal
from modelstage_vllm.adapters.settings import AdapterSettings

MAX_ADAPTERS = 1000
"""However small they are. Each is a few series in /metrics, and a few lines of a bounded record."""
WAIT_SECONDS = 10.0
_TICK = 0.1
_NAME_CHARACTERS = 48  # At four bytes each, that still makes a file name.
T = TypeVar("T")

_TIDY_SECONDS = 1.0
_IDLE_SECONDS = 1.0  # The abort of a request that has just ended may not have been sent to the engine yet.
_CHECK_SECONDS = 20.0
"""How often an adapter that is in use is compared with the store. Requests go on meanwhile."""
_TRUSTED_SECONDS = 45.0
"""When the last comparison is older, a request waits for the next."""
_REPLACE_SECONDS = 300.0  # How long a request waits for those that use the version before.
_SEE_LOG = "The server's log says why."


@dataclass(eq=False)
class Place:
    """The room of one adapter. Its path is never used again, because vLLM keys cached prefixes by it."""

    name: str
    path: Path
    size: int
    used_at: float = field(default_factory=time.monotonic)


class Space:
    """The disk that staged adapters share. Room is taken before a download, so the limit always holds.

    `release` has vLLM let go of a place that is not busy. Only then are its files removed.
    """

    def __init__(
        self,
        folder: Path,
        limit: int,
        is_busy: Callable[[Place], bool],
        release: Callable[[Place], Awaitable[None]],
        *,
        wait: float = WAIT_SECONDS,
    ) -> None:
        self.places: dict[str, Place] = {}
        self._folder, self._limit, self._wait = folder, limit, wait
        self._is_busy, self._release = is_busy, release
        self._numbers = itertools.count(1)
        self._changing = asyncio.Lock()

    async def reserve(self, name: str, size: int) -> Place:
        """Evicts the adapters that have been idle for longest. Busy ones are waited for, but not for long."""
        deadline = time.monotonic() + self._wait
        while True:
            async with self._changing:
                while victim := self._next_to_evict(name, size):
                    await self._remove(victim)
                    log.info("adapter_evicted", adapter=victim.name, to_make_room_for=name)
                if name not in self.places and self._fits(size):
                    path = self._folder / f"{next(self._numbers)}-{name[:_NAME_CHARACTERS]}"
                    self.places[name] = Place(name, path, size)
                    return self.places[name]
            if time.monotonic() > deadline:
                problem = f"There is no room for the adapter {name!r}, because requests are using the others."
                raise ModelstageError(Reason.VOLUME_FULL, problem, "Try again, or raise --adapters-size.")
            await asyncio.sleep(_TICK)

    async def free(self, place: Place) -> None:
        """The caller knows that nothing uses it, and that nothing can begin to."""
        async with self._changing:
            if self.places.get(place.name) is place:
                await self._remove(place)

    def _next_to_evict(self, name: str, size: int) -> Place | None:
        """None if there is room, or if evicting all that is idle would not make enough."""
        if earlier := self.places.get(name):  # vLLM 0.32 fails on a batch with two adapters of one name.
            return None if self._is_busy(earlier) else earlier
        victims: list[Place] = []
        oldest_first = sorted(self.places.values(), key=lambda place: place.used_at)
        idle = (
            place for place in oldest_first if not self._is_busy(place)
        )  # Lazily, since asking takes time.
        while not self._fits(size, without=victims):
            if not (victim := next(idle, None)):
                return None
            victims.append(victim)
        return victims[0] if victims else None

    def _fits(self, size: int, without: Sequence[Place] = ()) -> bool:
        taken = sum(place.size for place in self.places.values()) - sum(place.size for place in without)
        return len(self.places) - len(without) < MAX_ADAPTERS and taken + size <= self._limit

    async def _remove(self, place: Place) -> None:
        await self._release(place)
        await in_thread(lambda: shutil.rmtree(place.path, ignore_errors=True))
        del self.places[place.name]


@dataclass
class _Ready:
    """An adapter that the workers have tried. vLLM has yet to list it, lists it, or has dropped it."""

    proof: Proof
    found: Found
    checked_at: float
    checking: asyncio.Task[None] | None = None
    state: Literal["current", "replaced", "deleted"] = "current"
    listed: bool = False
    dropped_at: float | None = None


class OnDemand:
    """It lives on vLLM's event loop. The store is read on another, so that answers keep streaming."""

    def __init__(self, settings: AdapterSettings, server: ApiServer, progress: Progress) -> None:
        self._server, self._progress = server, progress
        self._finder = Finder(settings)
        self._loop = BackgroundLoop(self._finder)
        self._space = Space(Path(settings.folder), settings.size, self._is_busy, self._release)
        self._ready: dict[Place, _Ready] = {}
        self._preparing: dict[str, asyncio.Task[Place | ModelstageError | None]] = {}
        self._chores = [asyncio.create_task(work) for work in (self._keep_tidy(), self._notice_deletions())]
        self.usage = Usage(self._admit, self._note_use)

    async def close(self) -> None:
        for task in (*self._chores, *self._preparing.values()):
            await cancel(task)
        self._loop.close()
        self._progress.close()

    async def path_of(self, name: str, *, may_load: bool) -> Path | None:
        """None if there is no such adapter. Raises the answer for the client."""
        if not may_load:
            self._server.give_back_id()
            return None
        if (place := self._space.places.get(name)) and place in self._ready:
            self._follow(place)
            if not self._ready[place].dropped_at:  # Its first client left before vLLM had listed it.
                return place.path
        if name not in self._preparing:
            if self._finder.catalog.rules_out(name):
                self._server.give_back_id()
                self._progress.adapter_lookup_was("unknown")
                return None
            self._preparing[name] = asyncio.create_task(self._prepare(name))
        # The work goes on without this client, so that one which gives up early gets further next time.
        outcome = await asyncio.shield(self._preparing[name])
        if isinstance(outcome, Place):
            return outcome.path
        if outcome is None:
            self._progress.adapter_lookup_was("unknown")
            return None
        self._progress.adapter_lookup_was("refused" if is_refusal(outcome) else "failed")
        raise _answer(name, outcome)

    def follow_vllm(self) -> None:
        """Bring our record up to what vLLM lists. It tells nobody of a change."""
        for place in self._ready:
            self._follow(place)

    def _follow(self, place: Place) -> None:
        ready = self._ready[place]
        if ready.dropped_at or ready.listed == self._server.lists(place.name, place.path):
            return
        if ready.listed:
            self._drop(ready)
            log.info("adapter_unloaded", adapter=place.name)
        else:
            self._announce(place, ready)

    async def _admit(self, name: str) -> None:
        """Holds a request back from a copy that the store no longer has.

        vLLM 0.32 fails on a batch with two adapters of one name, so the requests for the old one end first.
        """
        deadline = time.monotonic() + _REPLACE_SECONDS
        while ready := self._in_service(name):
            age = time.monotonic() - ready.checked_at
            if age > _TRUSTED_SECONDS:
                await asyncio.shield(self._check(ready))
            elif age > _CHECK_SECONDS:
                self._check(ready)
            if ready.state == "current":
                return
            if ready.state == "deleted":
                raise HTTPException(HTTPStatus.NOT_FOUND, f"The model `{name}` does not exist.")
            if time.monotonic() > deadline:
                text = f"The adapter {name!r} is being replaced. Try again."
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, text)
            await asyncio.sleep(_TICK)

    def _check(self, ready: _Ready) -> asyncio.Task[None]:
        async def check() -> None:
            try:
                if change := await self._in_background(self._finder.change_of(ready.found)):
                    ready.state = change
                    log.info("adapter_outdated", adapter=ready.found.name, change=change)
            finally:
                ready.checked_at, ready.checking = time.monotonic(), None

        ready.checking = ready.checking or asyncio.create_task(check())
        return ready.checking

    async def _notice_deletions(self) -> None:
        """Also of adapters that nobody asks for. One listing answers for all."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._ready:
                await self._in_background(self._finder.update_catalog())
            for place, ready in self._ready.items():
                if self._finder.catalog.rules_out(place.name):
                    self._check(ready)

    async def _prepare(self, name: str) -> Place | ModelstageError | None:
        try:
            found = await self._in_background(self._finder.find(name))
            return await self._stage(found) if found else None
        except ModelstageError as error:
            return error
        except Exception as error:
            log.error("adapter_failed", adapter=name, message=(failure := as_failure(error)).message)
            return failure
        finally:
            del self._preparing[name]

    async def _stage(self, found: Found) -> Place:
        with self._finder.refusals.noting(found.name, found.page):
            place = await self._space.reserve(found.name, found.size)
        try:
            proof = await self._in_background(self._finder.stage(found, place.path))
            whole = not self._finder.base.takes_parts
            if problem := await self._server.try_adapter(found.name, place.path, whole=whole):
                remedy = "Check that it is a LoRA of this base model, as PEFT saves one."
                with self._finder.refusals.noting(found.name, found.page):
                    raise incompatible(found.name, problem, remedy)
        except Exception:
            await self._space.free(place)
            raise
        self._ready[place], place.used_at = _Ready(proof, found, place.used_at), time.monotonic()
        return place

    async def _in_background(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self._loop.submit(work))

    def _is_busy(self, place: Place) -> bool:
        """A worker reads the path again whenever it has dropped the adapter, and dies if it is gone."""
        if not (ready := self._ready.get(place)):
            return True
        # Once vLLM has dropped it, later requests for its name are for the next copy.
        wanted = time.monotonic() - place.used_at < _IDLE_SECONDS or self._server.is_resolving(place.name)
        return (
            (wanted and not ready.dropped_at)
            or self.usage.has(place.name, before=ready.dropped_at)
            or self._server.may_be_running(place.name)
            or self._server.lists_otherwise(place.name, place.path)
        )

    async def _release(self, place: Place) -> None:
        if ready := self._ready.get(place):
            self._drop(ready)
            await self._server.unload(place.name, place.path)
            del self._ready[place]

    def _announce(self, place: Place, ready: _Ready) -> None:
        ready.listed, manifest = True, ready.proof.staged.manifest
        report_small_files(manifest, ready.proof, self._progress)
        self._progress.adapter_lookup_was("loaded")
        self._progress.flush()
        log.info("adapter_loaded", adapter=place.name, source=manifest.source, revision=manifest.revision)

    def _drop(self, ready: _Ready) -> None:
        ready.dropped_at = ready.dropped_at or time.monotonic()
        self._progress.unloaded(ready.proof.staged.manifest.source)
        self._progress.flush()

    def _note_use(self, name: str) -> None:
        if self._in_service(name):
            self._space.places[name].used_at = time.monotonic()

    def _in_service(self, name: str) -> _Ready | None:
        ready = self._ready.get(self._space.places[name]) if name in self._space.places else None
        return ready if ready and not ready.dropped_at else None

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            self._server.drop_unused_locks()
            self.follow_vllm()
            for place, ready in list(self._ready.items()):
                if ready.state != "current" and not self._is_busy(place):
                    await self._space.free(place)


def _answer(name: str, error: ModelstageError) -> Any:
    """A client learns what is wrong with its adapter. Where that is kept is for the log alone."""
    if is_refusal(error):
        # Every URI, URL and path has a slash. Cutting one out could leave a part, as it may have spaces.
        told = next((text for text in (error.message, error.problem) if "/" not in text), _SEE_LOG)
        named = "" if repr(name) in told else f"The adapter {name!r} is refused. "
        return GracefulHTTPError(f"{error.reason.slug}: {named}{told}", HTTPStatus.BAD_REQUEST)
    why = "There is no room for it." if error.reason is Reason.VOLUME_FULL else _SEE_LOG
    text = f"{error.reason.slug}: The adapter {name!r} cannot be loaded now. {why} Try again."
    return GracefulHTTPError(text, HTTPStatus.SERVICE_UNAVAILABLE)
