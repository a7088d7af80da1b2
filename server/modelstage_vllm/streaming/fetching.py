"""One rank's reads from the store: into its own memory, or into a piece that it has claimed."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from modelstage.errors import as_failure
from modelstage.model.listing import StoredObject
from modelstage.pieces.folder import Claim, Writer
from modelstage.pieces.layout import LARGEST_PIECE
from modelstage.system.descriptors import free_descriptors
from modelstage.system.sizes import MIB
from modelstage_vllm.streaming.blocks import Need
from modelstage_vllm.streaming.downloads import Download, Downloads
from modelstage_vllm.streaming.events import Events
from modelstage_vllm.streaming.mapping import Memory
from modelstage_vllm.streaming.reading import Reading

_MAX_CLAIMS = 256
_DESCRIPTORS_PER_CLAIM = 8  # One is its own. The streamer needs the most.
_KEEP_SECONDS = 0.25
_CONFIRM_SECONDS = 0.05
_SHRINK = 4

OnEnd = Callable[[Need, bool, OSError | None], None]
"""Whether the bytes are where they were to go, and the error if the folder is to blame."""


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
        return not self.in_flight + pending or self.in_flight + pending + size <= min(
            self._allowed, self.most
        )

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
            batch, self._unconfirmed, self._is_confirming, self._confirmed_at = (
                self._unconfirmed,
                [],
                True,
                now,
            )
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
        self,
        need: Need,
        ranges: list[tuple[int, int]],
        memory: Memory,
        base: int,
        then: Callable[[bool], None],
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
