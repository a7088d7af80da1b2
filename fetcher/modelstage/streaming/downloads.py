"""Has child processes download pieces into the window. It kills one that is stuck, and tries again.

A child reads lines of JSON: first its setup, then `[address, key, offset, size, stored]` for each piece. It
answers each with a line that has the `address` and perhaps a `failure`. Several times a second, it says how
many bytes it has `received`, or null if it cannot tell. It ends with its parent.

Our own client repeats a request by itself. It tells of each `error`, and the `final` one ends the load.
"""

import asyncio
import contextlib
import dataclasses
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.pieces.layout import LARGEST_PIECE, Piece
from modelstage.status.progress import Progress
from modelstage.status.records import Failure
from modelstage.stores.interface import Store
from modelstage.stores.retry import RetryBudget, note_retry, stall_window
from modelstage.streaming.plan import Plan
from modelstage.streaming.versions import Versions
from modelstage.system.sizes import MIB, format_size

_LEAST_RATE = 2e4  # Bytes a second. A child that receives less is stuck.
_UNSEEN_RATE = 1e6  # Where traffic cannot be seen, a wait may last the timeout plus its bytes at this rate.
_MOST_UNSEEN = 256 * MIB  # Pieces are read in order, so one ends long before a large window is full.
_START_SECONDS = 10.0
_SURE_RETRIES = 2  # On a slow link, one attempt alone can outlast the timeout.
_SHRINK, _LEAST_PART = 4, 4 * MIB
_READS_PER_CLIENT = 8
_JOIN_SECONDS = 0.002  # How long a read waits for its neighbours.
_CLIENT_MEMORY = 256 * MIB  # Of the window, for each process of our own client. It takes a quarter of that.


class Quota:
    """Lets so many bytes be under way, first come first served. One request always fits.

    Once it is full, it waits for room for several, so that small pieces can share a request.
    """

    def __init__(self, most: int) -> None:
        self.most = self.allowed = most
        self._taken = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[None]:
        async with self._queue:
            room = size
            while self._taken and self._taken + room > self.allowed:
                room = max(size, min(LARGEST_PIECE, self.allowed // 4))
                self._freed.clear()
                await self._freed.wait()
            self._taken += size
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()


@dataclasses.dataclass
class _Run:
    """Pieces that follow each other in their shard and in the window, and so are read as one."""

    whole: Piece
    address: int
    reading: "asyncio.Task[None]" = dataclasses.field(init=False)

    def take(self, piece: Piece, address: int) -> bool:
        whole, size = self.whole, self.whole.size + piece.size
        if fits := piece.follows(whole) and address == self.address + whole.size and size <= LARGEST_PIECE:
            self.whole = whole._replace(size=size)
        return fits


class _Child(asyncio.Protocol):
    """One process. A read ends only when nothing can write to its place any more."""

    def __init__(
        self, process: "subprocess.Popen[bytes]", on_received: Callable[[int], None], progress: Progress
    ) -> None:
        self.process = process
        self.reads: dict[int, tuple[Piece, asyncio.Future[str | None]]] = {}
        self.ended = asyncio.get_running_loop().create_future()
        self.quiet_seconds = -_START_SECONDS
        """Since it last showed progress."""
        self.shows_traffic = True
        self.was_stuck = False
        self._on_received = on_received
        self._progress = progress
        self._received = self._seen = self._finished = 0
        self._unread = b""
        self._has_spoken = False
        self._input: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._input, _ = await loop.connect_write_pipe(asyncio.Protocol, self.process.stdin)
        self._input.writelines(self._unsent)
        await loop.connect_read_pipe(lambda: self, self.process.stdout)

    def send(self, message: object) -> None:
        line = msgspec.json.encode(message) + b"\n"
        if not self._input:
            self._unsent.append(line)
        elif not self._input.is_closing():
            self._input.write(line)

    async def read(self, piece: Piece, address: int) -> str | None:
        """Returns the failure, if any."""
        answer = asyncio.Future[str | None]()
        self.reads[address] = piece, answer
        self.send([address, piece.stored.key, piece.offset, piece.size, piece.stored])
        return await answer

    def data_received(self, data: bytes) -> None:
        if not self._has_spoken:
            self._has_spoken, self.quiet_seconds = True, 0
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in map(msgspec.json.decode, lines):
            if "error" in line:
                failure = msgspec.convert(line["error"], Failure)
                self.quiet_seconds = -_START_SECONDS  # It is not stuck, but pauses before the next attempt.
                if not failure.final:
                    note_retry(failure.error, self._progress)
                elif not (answer := self.reads.pop(line["address"])[1]).cancelled():
                    answer.set_exception(failure.error)
            elif "address" in line:
                self._tell(finished=0 if line["failure"] else self.reads[line["address"]][0].size)
                self._end_read(line["address"], line["failure"])
                self.quiet_seconds = self._received = 0
            elif line["received"] is None:
                self.shows_traffic = False
            elif not self.reads:
                self._seen = self._finished = 0
            else:
                self._received += line["received"]
                self._tell(seen=line["received"])
                if self._received >= _LEAST_RATE * max(1.0, self.quiet_seconds):
                    self.quiet_seconds = self._received = 0

    def connection_lost(self, _: Exception | None) -> None:
        """Its pipe closes with its last thread, so this does not wait."""
        self.process.kill()
        code = self.process.wait()
        if self._input:
            self._input.close()
        for address in list(self.reads):
            self._end_read(address, f"its process ended with {code}")
        self.ended.set_result(None)

    def _tell(self, *, seen: int = 0, finished: int = 0) -> None:
        """Traffic is seen late, or not at all, so a finished read counts too."""
        told = max(self._seen, self._finished)
        self._seen, self._finished = self._seen + seen, self._finished + finished
        self._on_received(max(self._seen, self._finished) - told)

    def _end_read(self, address: int, failure: str | None) -> None:
        if not (answer := self.reads.pop(address)[1]).cancelled():
            answer.set_result(failure)


class Downloads:
    """Through the streamer or, if they must be `of_one_version`, through processes of our own client.

    After a failure, the reads that are under way may finish, and the store is asked for the cause. A new
    child then goes on, with fresh credentials and a quarter as much at once. That grows back with each piece.
    """

    def __init__(
        self,
        plan: Plan,
        store: Store,
        versions: Versions,
        window: int,
        *,
        of_one_version: bool = False,
    ) -> None:
        """`window` is its descriptor."""
        self._plan = plan
        self._store = store
        self._versions = versions
        self._tuning = plan.tuning
        self._window = window
        self._of_one_version = of_one_version
        self._timeout = plan.options.timeout
        self._quota = Quota(max(plan.tuning.window, LARGEST_PIECE))
        self._children: list[_Child] = []
        self._is_healthy = asyncio.Event()
        self._is_healthy.set()
        self._run: _Run | None = None  # It has not begun, so it may still grow.
        self._failures = 0
        self._outage = RetryBudget(self._timeout, store.progress)  # Since the store last gave anything.
        self._attempts = RetryBudget(self._timeout, store.progress)

    async def read(self, piece: Piece, address: int) -> None:
        """Neighbours share a request, since a store limits their number and each takes a round trip."""
        if not (self._run and self._run.take(piece, address)):
            self._run = _Run(piece, address)
            self._run.reading = asyncio.create_task(self._read(self._run))
        await self._run.reading

    async def _read(self, run: _Run) -> None:
        await asyncio.sleep(_JOIN_SECONDS)
        if self._run is run:
            self._run = None
        piece, address = run.whole, run.address
        await self._versions.begin([piece.stored])
        while piece.size:
            async with self._quota.take(piece.size):
                while not self._is_healthy.is_set():
                    await self._is_healthy.wait()
                # After failures it comes in parts, since no attempt may get all of its requests through.
                part = piece._replace(size=min(piece.size, max(self._quota.allowed, _LEAST_PART)))
                if child := self._idle_enough():
                    failure = await child.read(part, address)
                else:
                    child = self._start()
                    failure, _ = await asyncio.gather(child.read(part, address), child.connect())
            if failure is None:
                self._versions.was_read(piece.stored)
                self._quota.allowed = min(self._quota.most, self._quota.allowed + part.size)
                self._failures = 0
                self._outage.renew()
                piece, address = (
                    piece._replace(offset=part.end, size=piece.end - part.end),
                    address + part.size,
                )
            elif self._is_healthy.is_set():
                await self._recover(piece.stored, self._unexplained(piece.stored, failure, child))

    def watch(self, seconds: float) -> None:
        """Call it with the time that has passed. One that waits for a slow consumer is not stuck."""
        if self._is_healthy.is_set() and not self._failures and not any(c.reads for c in self._children):
            self._outage.renew()
        for child in (child for child in self._children if child.reads):
            child.quiet_seconds += seconds
            # The streamer first gets the time to repeat a request by itself. A store may need ever longer.
            limit = min(2 * stall_window(self._timeout) * (1 + self._failures), max(2.0, self._timeout))
            if not (child.shows_traffic and self._store.connection):
                awaited = sum(piece.size for piece, _ in child.reads.values())
                limit = self._timeout + min(awaited, _MOST_UNSEEN) / _UNSEEN_RATE
            if child.quiet_seconds > limit:
                if child.was_stuck or not self._store.connection:  # A volume that hangs may write later.
                    raise self._unexplained(next(iter(child.reads.values()))[0].stored, "", child, stuck=True)
                child.was_stuck, child.quiet_seconds = True, -_START_SECONDS
                child.process.kill()

    def close(self) -> None:
        for child in self._children:
            child.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_START_SECONDS)

    def _idle_enough(self) -> _Child | None:
        """None if another should be started."""
        self._children = [child for child in self._children if not child.ended.done()]
        child = min(self._children, key=lambda child: len(child.reads), default=None)
        most = min(self._tuning.hashing_threads, max(2, self._tuning.window // _CLIENT_MEMORY))
        is_busy = child and self._of_one_version and len(child.reads) >= _READS_PER_CLIENT
        return None if is_busy and len(self._children) < most else child

    def _start(self) -> _Child:
        if self._of_one_version:
            where = self._plan.manifest.location, self._store.connection, self._timeout
            return self._spawn(["-m", f"{__package__}.client_process"], {"store": where}, {}, ())
        with self._store.streamer_access() as access:
            tuned = self._tuning.variables(self._store.connection, self._versions.latency)
            return self._spawn(
                [str(Path(__file__).with_name("streamer_process.py"))],
                {"root": access.root, "credentials": access.credentials},
                {**self._plan.variables, **tuned, **access.variables},
                access.descriptors,
            )

    def _spawn(
        self,
        program: list[str],
        setup: dict[str, Any],
        variables: Mapping[str, str | None],
        descriptors: tuple[int, ...],
    ) -> _Child:
        process = subprocess.Popen(
            [sys.executable, "-P", *program],
            env={name: value for name, value in {**os.environ, **variables}.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._window, *descriptors],
        )
        self._children.append(child := _Child(process, self._count, self._store.progress))
        child.send(setup | {"window": self._window})
        return child

    def _count(self, received: int) -> None:
        if self._store.connection:  # A folder's progress is what the ranks take.
            self._store.progress.fetched(received)
        if received >= _LEAST_RATE:
            self._outage.renew()

    async def _recover(self, stored: StoredObject, failure: ModelstageError) -> None:
        """Return when another attempt is worth making, or raise the cause."""
        self._is_healthy.clear()
        self._quota.allowed = min(self._quota.allowed, self._tuning.in_flight) // _SHRINK
        for child in self._children:
            await asyncio.gather(*(answer for _, answer in child.reads.values()))
            child.process.kill()
            await child.ended
        # One shard says how the store is. A store that throttles would never answer for all of them at once.
        await self._outage.run(lambda: self._versions.probe(stored, once=True))
        self._outage.renew()
        self._failures += 1
        if self._failures <= _SURE_RETRIES:
            self._attempts.renew()
        try:
            await asyncio.sleep(self._attempts.pause_after(failure))
        except ModelstageError:
            await self._versions.look_for_changes()
            raise
        self._is_healthy.set()

    def _unexplained(
        self, stored: StoredObject, failure: str, child: _Child, *, stuck: bool = False
    ) -> ModelstageError:
        where, uri = self._store.describe(stored.key), self._store.uri(stored.key)
        if stuck or child.was_stuck:
            return ModelstageError(
                Reason.STORE_STALLED,
                f"Reads of {where} hang, or bring less than {format_size(int(_LEAST_RATE))} a second.",
                "Check the link and any proxy, or the volume's server, or raise --timeout.",
                uri=uri,
            )
        who = "A read" if self._of_one_version else "The streamer"
        return ModelstageError(
            Reason.STREAM_FAILED,
            f"{who} failed on {where} ({failure}), although small reads work.",
            "Check proxies and rate limits on large reads. RUNAI_STREAMER_LOG_TO_STDERR=1 shows its own log.",
            uri=uri,
        )
