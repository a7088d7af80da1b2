"""Hands over a stream's spans from the node's pieces, and gives a wait for them its deadline."""

import concurrent.futures
import dataclasses
import queue
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator
from typing import Any

import torch

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.system.tasks import in_background
from modelstage_vllm.streaming.blocks import Block, Step, blocks_of
from modelstage_vllm.streaming.reading import Node, Reading, no_bytes
from modelstage_vllm.streaming.schedule import Schedule
from modelstage_vllm.streaming.spans import Span

_POLL = 0.05
_CLOSE_SECONDS = 5.0


class PieceReader:
    """Each span with its bytes, once. The shards in `verified` need no check of the window's own."""

    def __init__(self, reading: Reading, node: Node, verified: Container[StoredObject]) -> None:
        self._reading = reading
        self._node = node
        self._verified = verified
        self._held: deque[tuple[Block, weakref.finalize[Any, Any]]] = deque()

    def run(self) -> Generator[tuple[Span, Any], None, None]:
        reading = self._reading
        blocks = blocks_of([span for span in reading.spans if span.size], self._node.pieces)
        self._schedule = schedule = Schedule(blocks, self._node, reading, self._verified)
        if schedule.window_size and reading.settings.sharers > 1:
            reading.progress.shares_a_read_of(
                sum(each.size for each in {span.stored for span in reading.spans})
            )
        window = self._node.window
        ahead = self._node.ahead.union(window.contents() if window else ())
        reading.log(
            head_start_bytes=sum(
                size for b in blocks for n in b.needs if n.piece.name in ahead for _, size in n.ranges
            ),
            window_bytes=schedule.window_size,
        )
        self._thread = in_background(schedule.run)
        try:
            arrivals = (item for block in blocks for item in self._spans_of(block))
            for span in reading.spans:
                yield next(arrivals) if span.size else (span, no_bytes())
            arrivals.close()
        finally:
            self._detach(lambda _: True)
            schedule.events.post(schedule.stop)
            concurrent.futures.wait([self._thread], _CLOSE_SECONDS)
            for block in blocks:
                block.memory = None
        downloads = schedule.fetching.downloads
        while downloads and not downloads.has_ended(_POLL):
            reading.stalls.watch(reading.spans[-1].stored, by_traffic=False)
        # A piece of the cache is sealed with its version confirmed. Any other may be of a later one.
        if schedule.fetching.has_read or any(
            n.folder is not self._node.cache for b in blocks for n in b.needs
        ):
            reading.versions.confirm()

    def _spans_of(self, block: Block) -> Iterator[tuple[Span, Any]]:
        schedule = self._schedule
        self._detach(lambda held: block.before + block.size - held.before > schedule.reach)
        self._wait()
        assert block.memory
        view = block.memory.view()
        if all(need.released for need in block.needs):
            block.memory = None
        else:
            finalizer = weakref.finalize(view, schedule.events.post, schedule.released, block)
            self._held.append((block, finalizer))
        schedule.events.post(schedule.taken, block)
        data = torch.frombuffer(view, dtype=torch.uint8)
        parts = deque(data[span.offset - block.offset :][: span.size] for span in block.spans)
        del view, data
        for span in block.spans:
            yield dataclasses.replace(span, origins=block.origins_of(span)), parts.popleft()

    def _detach(self, is_too_old: Callable[[Block], bool]) -> None:
        """Some models keep tensors. Those would hold the window, and their memory would not show in it."""
        while self._held and (not self._held[0][1].alive or is_too_old(self._held[0][0])):
            block, finalizer = self._held.popleft()
            if (alive := finalizer.peek()) and block.memory:
                block.memory.detach()
                finalizer()
            del alive

    def _wait(self) -> None:
        schedule, reading = self._schedule, self._reading
        fetching, stalls, began = schedule.fetching, reading.stalls, time.monotonic()
        seen = schedule.moved_at
        stalls.restart_clock()
        while True:
            try:
                schedule.ready.get(timeout=_POLL)
                return
            except queue.Empty:
                pass
            if self._thread.done():
                self._thread.result()
            need, downloads = schedule.next_need, fetching.downloads
            is_ours = bool(fetching.in_flight) and (need.step is not Step.AWAITED or bool(fetching.failure))
            if seen != (seen := schedule.moved_at):
                stalls.restart_clock()
            if (failure := fetching.failure) and not fetching.in_flight:
                reading.recover(*failure)
                self._resume()
                began = time.monotonic()
            elif is_ours:
                stalls.watch(need.piece.stored, by_traffic=bool(downloads and downloads.is_on_the_network))
                began = time.monotonic()
            else:
                stalls.pause_clock()
                self._check_folders(began, need.step)

    def _resume(self) -> None:
        resumed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._schedule.events.post(self._schedule.fetching.resume)
        self._schedule.events.post(resumed.set_result, None)
        concurrent.futures.wait([resumed, self._thread], self._reading.settings.timeout, "FIRST_COMPLETED")

    def _check_folders(self, began: float, step: Step) -> None:
        """Every wait for another process has an end. One for a volume that hangs would have none."""
        schedule, timeout = self._schedule, self._reading.settings.timeout
        since = schedule.moved_at if step in (Step.FETCHING, Step.PLACING) else schedule.ticked_at
        if (waited := time.monotonic() - max(began, since)) > 2 * timeout:
            folder = self._node.cache or self._node.window
            raise ModelstageError(
                Reason.STORE_STALLED,
                f"Reading or writing {folder and folder.path} has hung for {waited:.0f} s.",
                "Check that volume and the node's log, or start without --node-cache.",
            )
