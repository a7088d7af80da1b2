"""One rank's part in the window: what it may add, what it frees, and whom it stops waiting for."""

import time
from collections.abc import Callable

from modelstage.pieces.folder import Claim, footprint
from modelstage.pieces.layout import identity_of
from modelstage.pieces.window import Readers, Window, size_for_ranks
from modelstage.status.logs import log
from modelstage.system.sizes import format_size
from modelstage_vllm.streaming.blocks import Need
from modelstage_vllm.streaming.settings import StreamSettings

_LATE_PATIENCE = 3  # Replicas boot apart, so a rank that is yet to come gets this many times as long.
_SETTLE_SECONDS = 0.25
_LISTING_SHARE = 0.1  # Of a core. A large head start makes for a long listing.
_READER_BYTES, _READER_BYTES_PER_PIECE = 8192, 16


class Sharing:
    """`size` is the window's, and 0 if this rank only takes from it. Only one thread may call this."""

    def __init__(
        self, window: Window, needs: list[Need], settings: StreamSettings, in_flight: int, load: str
    ) -> None:
        self.window = window
        self.contents = window.contents()
        self.is_fresh = False
        """It has just been listed. Only then may pieces be claimed, since that takes another listing."""
        self._ranks = settings.sharers
        self._rank = settings.rank
        self._freeing: set[str] = set()
        self._moved_at = time.monotonic()
        self._list_at = 0.0
        self._crowded_bytes = 0
        self._readers: Readers | None = None
        self.size = 0
        names = [need.piece.name for need in needs]
        try:
            self._readers = Readers(
                window, identity_of(load), identity_of(self._rank)[:8], self._ranks, names
            )
            if self._ranks > 1:
                self._choose_size(needs, settings.window_size, in_flight)
        except OSError as error:
            self.stop_adding(str(error))
        # Head start may have been able to afford more than the ranks. They fill up as that drains.
        self._inherited = set() if settings.window_size else {n for n in self.contents if window.is_begun(n)}
        self._most = max(self.size, sum(self.contents[name] for name in self._inherited))
        self._overhead = self._ranks * (_READER_BYTES + _READER_BYTES_PER_PIECE * len(needs))
        self._room = 0

    def refresh(self, in_pool: Callable[..., object]) -> bool:
        """Look at the window, and have what nobody needs removed. False if it is too soon for that."""
        began, worked = time.monotonic(), time.thread_time()
        self.is_fresh = began >= self._list_at
        if not self.is_fresh:
            return False
        earlier = self.contents.keys()
        self._list()
        if earlier - self.contents.keys():
            self._moved_at = began
        self._freeing &= self.contents.keys()
        if self._readers:
            self._readers.refresh()
            for name in self._readers.unneeded(self.contents.keys() - self._freeing):
                self._freeing.add(name)
                in_pool(self.window.remove, name)
        self._list_at = began + (time.thread_time() - worked) / _LISTING_SHARE
        return True

    def advance(self, position: int) -> None:
        if self._readers:
            self._readers.advance(position)
        self._moved_at = time.monotonic()

    def is_shared(self, need: Need) -> bool:
        """Whether it is worth a place in the window."""
        return bool(self.size and self._readers and self._readers.others_needing(need.piece.name))

    def part_for(self, need: Need) -> int:
        """How much of the window the ranks that load this piece may count on."""
        if not (self.size and self._readers):
            return 0
        return self.size * min(self._ranks, 1 + self._readers.others_with(need.piece.name)) // self._ranks

    def has_room(self, need: Need, ahead: int) -> bool:
        """For a piece that lies so many bytes ahead. Each pipeline stage keeps to its part of the window."""
        assert self._readers
        needing = 1 + self._readers.others_needing(need.piece.name)
        within_part = needing >= self._ranks or ahead <= self._most * needing // self._ranks
        return within_part and footprint(need.piece.size) <= self._room

    def claim(self, need: Need) -> Claim | None:
        """It is not to be written until `overdrawn` has allowed it."""
        self._room -= footprint(need.piece.size)
        return self.window.claim(need.piece)

    def overdrawn(self) -> int:
        """By how many bytes, since others may have claimed at the same moment."""
        self._list()
        return -self._room

    def may_wait(self) -> bool:
        """The very next piece has no room. False if waiting will bring none."""
        assert self._readers
        waited = time.monotonic() - self._moved_at
        if waited < _SETTLE_SECONDS:
            return True
        if not (passed := self._readers.passed(self.contents.keys() - self._freeing)):
            return False
        if waited > self.window.patience * (_LATE_PATIENCE if self._readers.late else 1):
            late = self._readers.late
            if (count := self._readers.leave_behind(passed[0])) or late:
                message = "The window no longer waits for them, and they read for themselves what they miss."
                log.warning("ranks_left_behind", rank=self._rank, stopped=count, late=late, message=message)
        return True

    def crowded_out(self, need: Need) -> None:
        """This rank reads a piece for itself, for lack of room. Now and then that is to be expected."""
        before, self._crowded_bytes = self._crowded_bytes, self._crowded_bytes + need.piece.size
        if before <= self.size < self._crowded_bytes:
            message = (
                "It holds nothing that this rank may free, so the rank reads for itself until there is room."
            )
            log.warning("window_full", rank=self._rank, folder=self.window.path, message=message)

    def stop_adding(self, why: str) -> None:
        self.size = 0
        if self._ranks > 1:
            log.warning("sharing_off", rank=self._rank, why=f"each rank reads for itself: {why}")

    def close(self) -> None:
        if self._readers:
            self._readers.close()

    def _choose_size(self, needs: list[Need], asked: int | None, in_flight: int) -> None:
        size = size_for_ranks(self.window, asked)
        # With less under way than one rank would have alone, sharing would be the slower way.
        least = 2 * footprint(max(need.piece.size for need in needs))
        least = max(least, 0 if size == asked else 2 * in_flight)
        least = min(least, 2 * sum(footprint(need.piece.size) for need in needs))
        if size >= least:
            self.size = size
        else:
            self.stop_adding(
                f"{self.window.path} has room for {format_size(size)}, and sharing needs {format_size(least)}"
            )

    def _list(self) -> None:
        self.contents = self.window.contents()
        self._inherited &= self.contents.keys()
        used = sum(self.contents.values()) + self._overhead
        self._room = min(self._most - used, self.size - used + sum(self.contents[n] for n in self._inherited))
