"""Decides, piece by piece, where one rank's bytes come from. It moves none of them itself.

Far ahead, it claims the pieces that nobody has, as many as its streamer can take. So the ranks divide the
reading by their speed, and one that is late or dead has no share. Close ahead, it puts whole pieces in place.
"""

import os
import queue
import time
from collections.abc import Container
from concurrent.futures import Future

from modelstage.model.listing import StoredObject
from modelstage.pieces.folder import Claim, PieceFolder, State, footprint
from modelstage.status.logs import log
from modelstage.status.records import Origin
from modelstage.system.resources import usable_cores
from modelstage.system.sizes import GIB, MIB
from modelstage_vllm.streaming.blocks import Block, Memory, Need, Step
from modelstage_vllm.streaming.fetching import Events, Fetching
from modelstage_vllm.streaming.reading import Node, Reading
from modelstage_vllm.streaming.sharing import Sharing

_BUSY_TICK, _IDLE_TICK = 0.004, 0.016
_PLACE_AHEAD = 128 * MIB
_LOOKS = 4  # At pieces that are not there yet, in one tick.
_MAX_THREADS = 8
_REACH = 2 * GIB  # Where no window bounds it.


class Schedule:
    """`run` is its thread, and puts each block on `ready` in order. Other threads go through `events`."""

    def __init__(
        self, blocks: list[Block], node: Node, reading: Reading, verified: Container[StoredObject]
    ) -> None:
        settings = reading.settings
        self.ready: queue.SimpleQueue[Block] = queue.SimpleQueue()
        self.events = Events(min(_MAX_THREADS, max(2, usable_cores() // settings.local_ranks)))
        self.fetching = Fetching(reading, self.events, self._fetched)
        self.moved_at = self.ticked_at = time.monotonic()
        self._blocks = blocks
        self._needs = [need for block in blocks for need in block.needs]
        self._node = node
        self._reading = reading
        self._verified = verified
        self._sharing = node.window and Sharing(
            node.window, self._needs, settings, reading.tuning.in_flight_bytes, reading.load
        )
        self.window_size = self._sharing.size if self._sharing else 0
        if self.window_size:
            self.fetching.most = min(self.fetching.most, self.window_size // (2 * settings.sharers))
        self.reach = 3 * self.window_size // 4 or _REACH
        """How far the stream may be ahead of a mapped block that the consumer still holds."""
        self._taken = self._readied = 0  # Blocks.
        self._fetch_from = self._unplaced = self._position = 0  # Needs.
        self._own_bytes = 0
        self._in_window: set[Need] = set()
        self._is_stopped = self._is_crowded_out = False

    @property
    def next_need(self) -> Need:
        return self._needs[min(self._unplaced, len(self._needs) - 1)]

    def run(self) -> None:
        try:
            while not self._is_stopped:
                self._tick()
                self.events.run_some(_BUSY_TICK if self.ready.empty() else _IDLE_TICK)
        finally:
            self.events.close()
            self.fetching.close()
            if self._sharing:
                self._sharing.close()

    def stop(self) -> None:
        self._is_stopped = True

    def taken(self, block: Block) -> None:
        self._taken += 1
        self._own_bytes -= block.size * block.is_own

    def released(self, block: Block) -> None:
        """The consumer has let go of it, or it has been detached."""

        def passed(_: object) -> None:
            for need in block.needs:
                need.released = True

        # Unmapping takes time, which neither the consumer nor this thread has.
        self.events.when_done(self.events.in_pool(setattr, block, "memory", None), passed)

    def _tick(self) -> None:
        self.ticked_at = time.monotonic()
        position = self._position
        while self._position < len(self._needs) and self._needs[self._position].released:
            self._position += 1
        if self._sharing:
            if self._position > position:
                self._sharing.advance(self._position)
            if self._sharing.refresh(self.events.in_pool):
                for need in [n for n in self._in_window if n.piece.name not in self._sharing.contents]:
                    self._vanished(need)
        self._place_ahead()
        self._fetch_ahead()
        self.fetching.tick()

    def _fetch_ahead(self) -> None:
        tentative: list[tuple[Need, Claim]] = []
        while self._fetch_from < len(self._needs):
            need = self._needs[self._fetch_from]
            if need.step is Step.OPEN and not (self._is_listed(need) or self._begin(need, tentative)):
                break
            self._is_crowded_out &= need.folder is None  # Until it meets a piece that is shared.
            self._fetch_from += 1
        if tentative and self._sharing:
            excess = self._sharing.overdrawn()
            while tentative and excess > 0:
                need, claim = tentative.pop()
                claim.close()
                self._reopen(need)
                excess -= footprint(need.piece.size)
            for need, claim in tentative:
                self.fetching.into_claim(need, claim, lasts=False)

    def _is_listed(self, need: Need) -> bool:
        if need.alone:
            return False
        if self._node.cache and need.piece.name in self._node.cached and not need.failures:
            self._await(need, self._node.cache)
        elif self._node.head_start and need.piece.name in self._node.ahead and not need.failures:
            self._await(need, self._node.head_start)
        elif self._sharing and need.piece.name in self._sharing.contents:
            self._await(need, self._sharing.window)
        return need.step is Step.AWAITED

    def _begin(self, need: Need, tentative: list[tuple[Need, Claim]]) -> bool:
        """False if it has to wait."""
        cache, sharing, piece = self._node.cache, self._sharing, need.piece
        pending = sum(other.piece.size for other, _ in tentative)
        if not self.fetching.takes(piece.size, pending=pending, claims=len(tentative)):
            return False
        if cache and not need.alone and cache.look(piece) is not State.MISSING:
            self._await(need, cache)
            return True
        if self._reading.is_offline:
            self.fetching.failure = piece.stored, "the node cache lacks a piece"
            return False
        if not self._fits(need, pending + piece.size):
            return False
        cacheable = cache and not need.alone and cache.takes(piece)
        if cache and cacheable and cache.keeps_up():
            if claim := self._claim(need, cache):
                self.fetching.into_claim(need, claim, lasts=True)
            return need.step is not Step.OPEN
        if sharing and not need.alone and sharing.is_shared(need):
            if not sharing.is_fresh:
                return False
            ahead = 0 if need.block == self._taken else need.before - self._needs[self._position].before
            if sharing.has_room(need, ahead):
                if claim := self._claim(need, sharing.window):
                    tentative.append((need, claim))
            elif self._is_crowded_out or (self._is_waited_for(need) and not sharing.may_wait()):
                self._is_crowded_out = True
                self._read_alone(need)
                if need.step is Step.FETCHING:
                    sharing.crowded_out(need)
        else:
            self._read_alone(need)
        if cacheable and need.step is Step.FETCHING:
            self._reading.progress.outran_cache()
        return need.step is not Step.OPEN

    def _claim(self, need: Need, folder: PieceFolder) -> Claim | None:
        try:
            claim = (
                self._sharing.claim(need)
                if self._sharing and folder is self._sharing.window
                else folder.claim(need.piece)
            )
        except OSError as error:
            self._stop_writing(folder, error)
            return None
        if claim:
            need.step, need.folder = Step.FETCHING, folder
        else:
            need.failures += folder.look(need.piece) is State.MISSING  # Something else may be in the way.
            need.alone = need.failures > _LOOKS
            if not need.alone:
                self._await(need, folder)
        return claim

    def _read_alone(self, need: Need) -> None:
        block = self._blocks[need.block]
        if memory := self._memory_of(need, own=True):
            need.step, need.folder = Step.FETCHING, None
            self.fetching.into_memory(need, memory, block.offset)

    def _fetched(self, need: Need, done: bool, error: OSError | None) -> None:
        if not done:
            if error and need.folder:
                self._stop_writing(need.folder, error)
            self._reopen(need)
            return
        need.origin, self.moved_at = Origin.STORE, time.monotonic()
        if need.folder:
            self._await(need, need.folder)
        else:
            need.step, need.released = Step.PLACED, True

    def _place_ahead(self) -> None:
        while self._unplaced < len(self._needs) and self._needs[self._unplaced].step is Step.PLACED:
            self._unplaced += 1
        while (
            self._readied < len(self._blocks)
            and self._blocks[self._readied].needs[-1].number < self._unplaced
        ):
            self.ready.put(self._blocks[self._readied])
            self._readied += 1
        if self._taken == len(self._blocks):
            return
        head, looks = self._blocks[self._taken], 0
        for number in range(self._unplaced, len(self._needs)):
            need = self._needs[number]
            if looks == _LOOKS or need.before > head.before + head.size + _PLACE_AHEAD:
                break
            if need.step in (Step.OPEN, Step.AWAITED) and not need.alone and not self._place(need):
                looks += 1

    def _place(self, need: Need) -> bool:
        """False if it is not there yet."""
        if need.step is Step.OPEN and not self._is_listed(need):
            # While our own reads are held up, others may still bring it.
            if not (self._node.cache and self._node.cache.look(need.piece) is State.WHOLE):
                return False
            self._await(need, self._node.cache)
        folder, block = need.folder, self._blocks[need.block]
        assert folder
        state = folder.look(need.piece)
        if state is State.WHOLE:
            part = self._sharing.part_for(need) if self._sharing and folder is self._node.window else 0
            self.reach = 3 * part // 4 or self.reach
            # A mapping would show a later write to the piece. A large one would hold most of the window.
            copies = bool(self._reading.settings.policy.demands) or 0 < part < 4 * block.size
            if not (memory := self._memory_of(need, own=copies)):
                return False
            self._in_window.discard(need)
            need.step = Step.PLACING
            checks = folder is self._node.cache or need.piece.stored not in self._verified
            work = self.events.in_pool(
                _put, folder, need, memory, need.piece.offset - block.offset, copies, checks
            )
            self.events.when_done(work, self._placed, need, copies)
        elif state is State.MISSING:
            self._vanished(need)
        elif (
            self._is_waited_for(need)
            and time.monotonic() - self.moved_at > self._reading.settings.timeout / 2
        ):
            need.alone = True  # Its claimant lives, but gets nothing from the store.
            self._reopen(need)
        return state is State.WHOLE

    def _placed(self, need: Need, copied: bool, work: Future[bool]) -> None:
        assert need.folder
        try:
            prefetched = work.result()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning(
                    "piece_unusable", folder=need.folder.path, key=need.piece.stored.key, cause=str(error)
                )
                need.folder.discard(need.piece)
            need.failures += 1
            need.alone = need.failures > 1
            self._reopen(need)
            return
        if need.folder is not self._node.cache:
            origin = Origin.HEAD_START if prefetched else Origin.NEIGHBOUR
        else:
            origin = Origin.CACHE if need.piece.name in self._node.cached or prefetched else Origin.NEIGHBOUR
        need.step, need.origin, need.released = Step.PLACED, need.origin or origin, copied
        self.moved_at = time.monotonic()

    def _memory_of(self, need: Need, *, own: bool) -> Memory | None:
        """None if the stream has as much memory of its own as it may."""
        block = self._blocks[need.block]
        if own and not block.is_own:
            if not self._fits(need, block.size):
                return None
            block.is_own = True
            self._own_bytes += block.size
        block.memory = block.memory or Memory(block.size)
        return block.memory

    def _fits(self, need: Need, size: int) -> bool:
        """The block that the consumer wants next always does."""
        if need.block == self._taken or self._blocks[need.block].is_own:
            return self.fetching.buffered <= self._reading.outstanding
        return self._own_bytes + self.fetching.buffered + size <= self._reading.outstanding

    def _is_waited_for(self, need: Need) -> bool:
        return need.number == self._unplaced and need.block == self._taken

    def _await(self, need: Need, folder: PieceFolder) -> None:
        need.step, need.folder = Step.AWAITED, folder
        if folder is self._node.window:
            self._in_window.add(need)

    def _vanished(self, need: Need) -> None:
        """What this rank has fetched once in vain, it does not put in a folder again."""
        self._node.cached.discard(need.piece.name)
        self._node.ahead.discard(need.piece.name)
        need.alone = need.origin is Origin.STORE
        self._reopen(need)

    def _reopen(self, need: Need) -> None:
        self._in_window.discard(need)
        need.step, need.folder = Step.OPEN, None
        self._fetch_from = min(self._fetch_from, need.number)

    def _stop_writing(self, folder: PieceFolder, error: OSError) -> None:
        if self._node.cache and folder is self._node.cache:
            self._node.cache.stop_writing(error)
        elif self._sharing and self._sharing.size:
            self._sharing.stop_adding(str(error))


def _put(folder: PieceFolder, need: Need, memory: Memory, at: int, copies: bool, checks: bool) -> bool:
    """Runs in the pool. Returns whether a prefetcher wrote the piece."""
    size = need.piece.size
    with folder.open(need.piece) as file:
        try:
            if copies:
                if os.preadv(file.descriptor, [memory.view(at, size)], 0) != size:
                    raise OSError(f"{need.piece.name} is too short")
            else:
                memory.map_file(at, size, file.descriptor)
                if checks:
                    memory.read_in(at, size)
            if checks:
                file.check(memory.view(at, size))
        except OSError:
            memory.unmap_file(at, size)
            raise
        return file.is_prefetched
