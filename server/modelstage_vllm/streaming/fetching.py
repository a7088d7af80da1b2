"""One rank's reads from the store: into its own memory, or into a piece that it has claimed.

The streamer's Python classes want every range at the start, but ranks divide the reading as they go. So this
drives its binding, from one thread. There a failed read also spoils no other.
"""

import functools
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from runai_model_streamer import FileStreamer
from runai_model_streamer.libstreamer.libstreamer import runai_request, runai_response, runai_response_str
from runai_model_streamer.s3_utils.s3_utils import S3Credentials

from modelstage.errors import as_failure
from modelstage.model.listing import StoredObject
from modelstage.pieces.folder import Claim, Writer
from modelstage.pieces.layout import LARGEST_PIECE
from modelstage.stores.interface import Store, StreamerAccess
from modelstage.system.resources import free_descriptors
from modelstage.system.sizes import MIB
from modelstage.system.tasks import THREAD_PREFIX
from modelstage_vllm.streaming.blocks import Memory, Need
from modelstage_vllm.streaming.reading import Reading
from modelstage_vllm.streaming.runai import python_variables, streamers_turn

_POLL_MILLISECONDS = 4
_MAX_CLAIMS = 256
_DESCRIPTORS_PER_CLAIM = 8  # One is its own. The streamer needs the most.
_KEEP_SECONDS = 0.25
_CONFIRM_SECONDS = 0.05
_SHRINK = 4

Ranges = list[tuple[int, int]]
OnEnd = Callable[[Need, bool, OSError | None], None]
"""Whether the bytes are where they were to go, and the error if the folder is to blame."""


class Events:
    """One thread that takes decisions, and a pool that moves the bytes.

    What is posted, from any thread or from a finalizer, runs in the thread that calls `run_some`.
    """

    def __init__(self, threads: int) -> None:
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(threads, f"{THREAD_PREFIX}-pieces")
        self.in_pool = self._pool.submit
        self._is_closed = False

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        if not self._is_closed:
            self._posted.put(functools.partial(function, *arguments))

    def when_done(self, future: Future[Any], function: Callable[..., object], *arguments: Any) -> None:
        """The future is its last argument."""
        future.add_done_callback(functools.partial(self.post, function, *arguments))

    def run_some(self, seconds: float) -> None:
        """All that are there, once there is one."""
        try:
            self._posted.get(timeout=seconds)()
        except queue.Empty:
            return
        while not self._posted.empty():
            self._posted.get()()

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown()
        while not self._posted.empty():
            self._posted.get()


class Download(NamedTuple):
    """Ranges of an object, as offset and size, for memory whose first byte is the object's at `base`."""

    stored: StoredObject
    ranges: Ranges
    memory: Memory
    base: int
    on_end: Callable[[str | None], None]
    """Called once, in another thread, with the streamer's message if it failed."""


class Downloads:
    """One run of the streamer, with the credentials that the store has when it starts."""

    def __init__(self, store: Store, tuning: Mapping[str, str]) -> None:
        self.is_on_the_network = False
        self._store = store
        self._tuning = tuning
        self._asked: queue.SimpleQueue[Download | None] = queue.SimpleQueue()
        self._running: dict[int, Download] = {}
        self._thread = threading.Thread(target=self._run, name="modelstage-streamer", daemon=True)
        self._thread.start()

    def submit(self, download: Download) -> None:
        self._asked.put(download)

    def close(self) -> None:
        """Without waiting: the streamer first drains its reads."""
        self._asked.put(None)

    def has_ended(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            with streamers_turn(self._store, self._tuning) as access, FileStreamer() as streamer:
                with python_variables(access.variables):
                    streamer.handle_object_store(
                        access.root, streamer.streamer, S3Credentials(**access.credentials)
                    )
                self.is_on_the_network = True
                self._pump(streamer.streamer, access)
        except Exception as error:
            # Only now that the streamer has closed may their memory be used again.
            message = str(error) or type(error).__name__
            for download in self._running.values():
                download.on_end(message)
            while later := self._asked.get():
                later.on_end(message)
        self._running.clear()

    def _pump(self, streamer: Any, access: StreamerAccess) -> None:
        failures: dict[int, str] = {}
        while True:
            while not (self._running and self._asked.empty()):
                if (download := self._asked.get()) is None:
                    return
                self._running[-1] = download  # So that it is answered if the request is refused.
                offsets, sizes = map(list, zip(*download.ranges, strict=True))
                addresses = [download.memory.address + offset - download.base for offset in offsets]
                path = access.root + download.stored.key
                number = runai_request(streamer, [path], [len(sizes)], offsets, sizes, addresses)
                self._running[number] = self._running.pop(-1)
                del download
            try:
                response = runai_response(streamer, _POLL_MILLISECONDS)
            except TimeoutError:
                continue
            if response is None or response[1] not in self._running:
                raise RuntimeError("it ended early")
            code, number, _, _, is_last = response
            if code:
                failures[number] = os.fsdecode(runai_response_str(code))
                if failures[number].lower().startswith("unknown"):  # It may still write to that memory.
                    raise RuntimeError(failures[number])
            if is_last:
                self._running.pop(number).on_end(failures.pop(number, None))


@dataclass(eq=False)
class _Claimed:
    """A claim, and the buffer that its bytes pass through."""

    need: Need
    claim: Claim
    buffer: Memory | None
    lasts: bool
    is_being_written: bool = False


class Fetching:
    """After a failure it takes no more until `resume`. All but `failure` belongs to the events' thread."""

    def __init__(self, reading: Reading, events: Events, on_end: OnEnd) -> None:
        self.failure: tuple[StoredObject, str] | None = None
        self.downloads: Downloads | None = None
        self.in_flight = self.buffered = 0
        self.most = self._allowed = reading.tuning.in_flight_bytes + LARGEST_PIECE
        self.has_read = False
        self._reading = reading
        self._events = events
        self._on_end = on_end
        self._claimed: set[_Claimed] = set()
        self._max_claims = max(1, min(_MAX_CLAIMS, free_descriptors() // _DESCRIPTORS_PER_CLAIM))
        self._spare: defaultdict[int, list[Memory]] = defaultdict(list)
        self._unconfirmed: list[_Claimed] = []
        self._is_confirming = False
        self._kept_at = self._confirmed_at = 0.0

    def takes(self, size: int, *, pending: int = 0, claims: int = 0) -> bool:
        """`pending` bytes and `claims` are about to be added too."""
        if self.failure or len(self._claimed) + claims >= self._max_claims:
            return False
        under_way = self.in_flight + pending
        return not under_way or under_way + size <= min(self._allowed, self.most)

    def into_memory(self, need: Need, memory: Memory, base: int) -> None:
        self._download(need, need.ranges, memory, base, lambda done: self._on_end(need, done, None))

    def into_claim(self, need: Need, claim: Claim, *, lasts: bool) -> None:
        """A piece that `lasts` beyond this load is sealed only once the store has confirmed its version."""
        piece, size = need.piece, _buffer_size(need)
        buffer = self._spare[size].pop() if self._spare[size] else Memory(size)
        self._claimed.add(claimed := _Claimed(need, claim, buffer, lasts))
        self.buffered += size
        ranges = [(piece.offset, piece.size)]
        self._download(need, ranges, buffer, piece.offset, functools.partial(self._downloaded, claimed))

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._kept_at > _KEEP_SECONDS:
            self._kept_at = now
            for claimed in self._claimed:
                if not claimed.is_being_written:
                    claimed.claim.keep()
        if self._unconfirmed and not self._is_confirming and now - self._confirmed_at > _CONFIRM_SECONDS:
            batch, self._unconfirmed = self._unconfirmed, []
            self._is_confirming, self._confirmed_at = True, now
            shards = list({claimed.need.piece.stored for claimed in batch})
            self._events.when_done(self._reading.versions.ask(shards, once=True), self._confirmed, batch)

    def resume(self) -> None:
        """With a new streamer, for its fresh credentials, and with less at once."""
        if self.downloads:
            self.downloads.close()
            self._allowed = min(self._allowed, self.most) // _SHRINK
        self.downloads = self.failure = None

    def close(self) -> None:
        """Call once the pool has ended."""
        if self.downloads:
            self.downloads.close()
        for claimed in self._claimed:
            claimed.claim.close()
        self._claimed.clear()
        self._spare.clear()

    def _download(
        self, need: Need, ranges: Ranges, memory: Memory, base: int, then: Callable[[bool], None]
    ) -> None:
        def ended(failure: str | None) -> None:
            self.in_flight -= need.piece.size
            if failure:
                self.failure = self.failure or (need.piece.stored, failure)
            else:
                self._allowed = min(self.most, self._allowed + need.piece.size)
            then(not failure)

        self.in_flight += need.piece.size
        self.has_read = True
        self.downloads = self.downloads or Downloads(self._reading.store, self._reading.variables)
        on_end = functools.partial(self._events.post, ended)
        self.downloads.submit(Download(need.piece.stored, ranges, memory, base, on_end))

    def _downloaded(self, claimed: _Claimed, done: bool) -> None:
        def write(data: memoryview) -> None:
            claimed.claim.write(data)
            if not claimed.lasts:
                claimed.claim.seal(Writer.RANK)

        if done and claimed.buffer:
            claimed.is_being_written = True
            work = self._events.in_pool(write, claimed.buffer.view(0, claimed.need.piece.size))
            self._events.when_done(work, self._written, claimed)
        else:
            self._end(claimed, False)

    def _written(self, claimed: _Claimed, work: Future[None]) -> None:
        claimed.is_being_written = False
        try:
            work.result()
        except OSError as error:
            self._end(claimed, False, error)
            return
        if claimed.lasts:
            self._return_buffer(claimed)
            self._unconfirmed.append(claimed)
        else:
            self._end(claimed, True)

    def _confirmed(self, batch: list[_Claimed], answer: Future[float]) -> None:
        self._is_confirming = False
        if refusal := answer.exception():
            self.failure = self.failure or (batch[0].need.piece.stored, as_failure(refusal).problem)
        for claimed in batch:
            try:
                if not refusal:
                    claimed.claim.seal(Writer.RANK)
            except OSError as error:
                self._end(claimed, False, error)
            else:
                self._end(claimed, not refusal)

    def _end(self, claimed: _Claimed, done: bool, error: OSError | None = None) -> None:
        self._return_buffer(claimed)
        self._claimed.remove(claimed)
        claimed.claim.close()
        self._on_end(claimed.need, done, error)

    def _return_buffer(self, claimed: _Claimed) -> None:
        if claimed.buffer:
            size = _buffer_size(claimed.need)
            self.buffered -= size
            if sum(each * len(buffers) for each, buffers in self._spare.items()) < self.most:
                self._spare[size].append(claimed.buffer)
            claimed.buffer = None


def _buffer_size(need: Need) -> int:
    """Few sizes, so that buffers can be used again."""
    return max(MIB, 1 << (need.piece.size - 1).bit_length())
