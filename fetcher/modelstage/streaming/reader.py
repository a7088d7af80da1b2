"""The reader's process, which serves the ranks of one load.

It ends with the last rank that is connected, unless others are still to come and its starter lives.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import socket
from collections.abc import Coroutine
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, as_failure
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Failure
from modelstage.stores.factory import open_store
from modelstage.streaming.messages import (
    ANSWER_SECONDS,
    NUMBER,
    Answer,
    Ask,
    Delivery,
    HeadStart,
    Join,
    News,
    frame,
    process_behind,
)
from modelstage.streaming.plan import Plan
from modelstage.streaming.schedule import Asked, Joined, Left, Released, Waited
from modelstage.streaming.transfer import Transfer
from modelstage.streaming.tuning import check_memory
from modelstage.system.resources import memory_headroom

_TICK = 0.1


class _Reports(Progress):
    """Collects what the reader would record and log, until a rank takes it."""

    def __init__(self) -> None:
        super().__init__()
        self.news = News()
        logger = logging.getLogger("modelstage")
        logger.setLevel(logging.INFO)
        logger.addFilter(self._keep_event)

    def _keep_event(self, record: logging.LogRecord) -> bool:
        self.news.events.append(vars(record)["modelstage"])
        return False

    def fetched(self, count: int) -> None:
        self.news.received += count

    def retried(self, error: ModelstageError) -> None:
        super().retried(error)
        self.news.retries.append(Failure.of(error, final=False))


@dataclasses.dataclass(eq=False)
class _Peer:
    """A rank or `serve`, and what it is yet to be told."""

    number: int
    line: socket.socket
    request: Join | HeadStart
    answer: Answer = dataclasses.field(default_factory=Answer)
    has_answer: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    has_joined: bool = False
    is_finishing: bool = False


class Reader:
    """All but the hashing and the disk runs on one event loop. `starter` is the parent's process ID."""

    def __init__(self, plan: Plan, starter: int) -> None:
        self._plan, self._starter, self._reports = plan, starter, _Reports()
        manifest = plan.manifest
        store = open_store(manifest.location, manifest.connection, plan.options.timeout, self._reports)
        self._transfer = Transfer(plan, store, self._start, self._hand)
        self._schedule = self._transfer.schedule
        self._peers: dict[int, _Peer] = {}
        self._came: set[str] = set()
        self._wanted: set[int] = set()
        self._to_read = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: dict[int, asyncio.Task[None]] = {}
        self._failure: Failure | None = None
        self._is_over = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        self._start(self._accept(listener))
        self._start(self._watch())
        await self._is_over.wait()
        for task in self._tasks - {*self._connections.values()}:
            task.cancel()
        await asyncio.sleep(0)  # They give up their claims.
        listener.close()
        self._transfer.close()
        while self._connections and self._failure:  # Each is told why, when it next asks.
            await asyncio.wait(self._connections.values(), timeout=_TICK)
            self._hang_up_on_the_dead()
        for peer in [peer for peer in self._peers.values() if isinstance(peer.request, HeadStart)]:
            peer.answer.methods = {}  # So that `serve` does not take this end for a crash.
            peer.has_answer.set()
        if self._connections:
            await asyncio.wait(self._connections.values(), timeout=ANSWER_SECONDS)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self._failure = self._failure or Failure.of(as_failure(error))
                self._is_over.set()
                for peer in self._peers.values():
                    peer.has_answer.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        for number in itertools.count():
            line, _ = await asyncio.get_running_loop().sock_accept(listener)
            if process_behind(line):
                self._connections[number] = self._start(self._serve(number, line))
            else:
                line.close()

    async def _serve(self, number: int, line: socket.socket) -> None:
        async def receive(kind: Any) -> Any:
            (length,) = NUMBER.unpack(await incoming.readexactly(NUMBER.size))
            return msgspec.msgpack.decode(await incoming.readexactly(length), type=kind)

        try:
            with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                socket.send_fds(line, [NUMBER.pack(os.getpid())], [self._transfer.window.descriptor])
                incoming, outgoing = await asyncio.open_unix_connection(sock=line)
                peer = self._peers[number] = _Peer(number, line, await receive(Join | HeadStart))
                if not self._is_over.is_set():
                    self._start(self._admit(peer))
                while True:
                    outgoing.write(frame(await self._answer(peer, await receive(Ask))))
        finally:
            del self._connections[number]
            if (gone := self._peers.pop(number, None)) and gone.has_joined:
                self._transfer.on(Left(number))
            self._end_if_unneeded()

    async def _admit(self, peer: _Peer) -> None:
        request, sizes = peer.request, self._schedule.sizes
        wants = await self._transfer.pieces_for(request.ranges)
        if isinstance(request, HeadStart):
            if request.budget:
                await self._transfer.ahead.run(wants, request.budget, self._plan.tuning.window)
        elif peer.number in self._peers:
            if not self._came:
                check_memory(request.holds, memory_headroom() + self._transfer.ahead.size)
            if not (self._came or self._plan.is_sample):
                log.info(
                    "streaming",
                    source=self._plan.manifest.source,
                    ranks=request.ranks,
                    head_start_bytes=self._transfer.ahead.size,
                    **vars(self._plan.tuning),
                )
            self._to_read += sum(sizes[number] for number in {*wants} - self._wanted)
            self._wanted.update(wants)
            self._came.add(request.rank)
            peer.has_joined = True
            self._transfer.on(Joined(peer.number, wants, is_last=len(self._came) >= request.ranks))
            self._ask(peer)

    async def _answer(self, peer: _Peer, ask: Ask) -> Answer:
        if ask.released:
            self._transfer.on(Released(ask.released))
        if not (peer.has_answer.is_set() or self._failure):
            if peer.has_joined:
                self._ask(peer)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await peer.has_answer.wait()
        answer, peer.answer = peer.answer, Answer()
        peer.has_answer.clear()
        if isinstance(peer.request, Join) or not self._came:
            answer.news, self._reports.news = self._reports.news, News()
        answer.failure, answer.reused, answer.to_read = self._failure, self._transfer.reused, self._to_read
        answer.head_start_bytes, answer.is_offline = self._transfer.ahead.size, self._transfer.is_offline
        answer.outran_cache = self._transfer.sources.outran_cache
        return answer

    def _ask(self, peer: _Peer) -> None:
        if not self._schedule.has_all(peer.number):
            self._transfer.on(Asked(peer.number))
        elif not peer.is_finishing:
            peer.is_finishing = True
            self._start(self._finish(peer))

    def _hand(self, number: int, pieces: list[Delivery]) -> None:
        self._peers[number].answer.pieces = pieces
        self._peers[number].has_answer.set()

    async def _finish(self, peer: _Peer) -> None:
        peer.answer.methods = await self._transfer.confirm(peer.request.ranges)
        peer.has_answer.set()

    async def _watch(self) -> None:
        """It counts ticks and not time, since the whole pod may have been paused."""
        while True:
            await asyncio.sleep(_TICK)
            self._transfer.sources.watch(_TICK)
            self._transfer.on(Waited(_TICK))
            if not self._schedule.is_gathering:
                self._transfer.ahead.stop(self._wanted)
            self._hang_up_on_the_dead()
            self._end_if_unneeded()

    def _hang_up_on_the_dead(self) -> None:
        """A fork of one may still have its socket."""
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                if not os.path.exists(f"/proc/{process_behind(peer.line)}"):
                    peer.line.shutdown(socket.SHUT_RDWR)

    def _end_if_unneeded(self) -> None:
        supervisors = sum(isinstance(peer.request, HeadStart) for peer in self._peers.values())
        is_awaited = self._schedule.is_gathering and (self._came or supervisors)
        if len(self._connections) == supervisors and not (is_awaited and os.getppid() == self._starter):
            self._is_over.set()
