"""One load inside the reader: it carries out what the schedule decides, and knows nothing of sockets."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import LARGEST_PIECE, Range, overlapping
from modelstage.pieces.outage import needed_offline, outage_cause, report_outage
from modelstage.status.logs import log
from modelstage.status.records import Origin
from modelstage.stores.interface import Store
from modelstage.stores.retry import note_retry, stall_window
from modelstage.streaming.messages import Delivery
from modelstage.streaming.plan import Plan, ShardPlan
from modelstage.streaming.read_ahead import ReadAhead
from modelstage.streaming.schedule import Arrived, Drop, Event, Forgotten, GoOnWithout, Hand, Read, Schedule
from modelstage.streaming.sources import Sources
from modelstage.streaming.verifier import Verifier, WideCheck
from modelstage.streaming.window import Window, in_pages
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel, in_thread

_BATCHES, _LARGEST_BATCH = 8, 64 * MIB  # A rank is handed this part of the window at once.
_TOO_LATE = "Start again. With digests from `modelstage seal`, damage is mended before vLLM gets it."


class Transfer:
    """`start` runs work whose failure ends the load, and `hand` gives pieces to the rank of that number."""

    def __init__(
        self,
        plan: Plan,
        store: Store,
        start: Callable[[Coroutine[Any, Any, None]], object],
        hand: Callable[[int, list[Delivery]], None],
    ) -> None:
        self._plan, self._store, self._start, self._hand = plan, store, start, hand
        self._pieces = [piece for shard in plan.shards for piece in shard.pieces]
        firsts = itertools.accumulate((len(shard.pieces) for shard in plan.shards), initial=0)
        self._first_of = {shard.stored: first for shard, first in zip(plan.shards, firsts, strict=False)}
        sizes, options, tuning = [piece.size for piece in self._pieces], plan.options, plan.tuning
        batch, wait_seconds = min(_LARGEST_BATCH, tuning.window // _BATCHES), stall_window(options.timeout)
        self.schedule = Schedule(sizes, tuning.window, batch, wait_seconds)
        self.window = Window(sizes, min(batch, LARGEST_PIECE))
        self.reused = min(in_pages(tuning.window + 2 * batch), self.window.length)
        self.is_offline = False
        self._cache = None
        if options.node_cache and store.connection:  # A folder is read in place.
            self._cache = NodeCache(options.node_cache, options.node_cache_size, wait_seconds)
        pool = ThreadPoolExecutor(tuning.hashing_threads)
        in_pool = functools.partial(asyncio.get_running_loop().run_in_executor, pool)
        self._verifier = Verifier(plan, store, self._cache, in_pool)
        self.sources = Sources(plan, store, self._cache, self.window, self._verifier, in_pool)
        self.ahead = ReadAhead(self._pieces, self.window, self.sources, self._is_sound, in_pool)
        self._addresses: dict[int, int] = {}
        self._origins: dict[int, Origin] = {}
        self._handed: set[int] = set()
        self._failed_checks: dict[WideCheck, list[bytes]] = {}
        self._admitted: set[str] = set()
        self._admitting = asyncio.Lock()
        self._is_closed = False

    async def pieces_for(self, ranges: Mapping[str, list[Range]]) -> list[int]:
        """Their numbers. Before the first byte, the store must show that it still has these shards."""
        shards = [shard for shard in self._plan.shards if shard.stored.key in ranges]
        read = [shard for shard in shards if ranges[shard.stored.key]]
        if not (self._cache and await self._goes_on_offline(self._cache, read, ranges)):
            await self.sources.versions.begin([shard.stored for shard in read])
        numbers = await gather_or_cancel(
            self._verifier.prepare(shard.stored, ranges[shard.stored.key], offline=self.is_offline)
            for shard in shards
        )
        return [self._first_of[s.stored] + n for s, each in zip(shards, numbers, strict=True) for n in each]

    async def confirm(self, ranges: Mapping[str, list[Range]]) -> dict[str, str]:
        """After a rank's last piece. Returns what has verified each of its shards."""
        shards = [shard.stored for shard in self._plan.shards if ranges.get(shard.stored.key)]
        await self.sources.versions.confirm(shards)
        return {stored.key: self._verifier.method(stored) for stored in shards}

    def on(self, event: Event) -> None:
        for action in () if self._is_closed else self.schedule.on(event):
            match action:
                case Read(number):
                    self._addresses[number] = self.window.take(self._pieces[number].size)
                    self._start(self._read(number))
                case Hand(rank, numbers):
                    self._hand(rank, [self._delivery(number) for number in numbers])
                case Drop(number):
                    self.window.give_back(self._addresses.pop(number), self._pieces[number].size)
                case GoOnWithout(stopped, late):
                    message = "The others no longer wait for them, and what they miss will be read again."
                    log.warning("ranks_left_behind", stopped=len(stopped), late=late, message=message)

    def close(self) -> None:
        """Only what ranks hold keeps its memory."""
        self._is_closed = True
        self.sources.close(after_load=bool(self._handed))
        for number in self._addresses.keys() - self.schedule.held.keys():
            self.window.give_back(self._addresses[number], self._pieces[number].size)
        self.window.free_unused_pages()
        if self._cache:
            self._cache.close()

    def _delivery(self, number: int) -> Delivery:
        piece, origin = self._pieces[number], self._origins[number]
        if origin is Origin.STORE:
            self._origins[number] = Origin.NEIGHBOUR  # So that the ranks' counts add up to what was read.
        self._handed.add(number)
        return Delivery(number, piece.stored.key, piece.offset, piece.end, self._addresses[number], origin)

    async def _read(self, number: int) -> None:
        address = self._addresses[number]
        if not (origin := await self.ahead.take(number, address)):
            origin = await self.sources.read(self._pieces[number], address)
            if not await self._is_sound(number, address):
                return
        self._origins[number] = origin
        self.on(Arrived(number))

    async def _is_sound(self, number: int, address: int) -> bool:
        """False if it completes a check that fails. All of that check's pieces are then forgotten."""
        piece = self._pieces[number]
        if failed := await self._verifier.add(piece, self.window.view(address, piece.size)):
            await self._start_over(failed, number if self._addresses.get(number) == address else None)
        return not failed

    async def _start_over(self, failed: WideCheck, last: int | None) -> None:
        """Once, and only if no rank has had any of its pieces. `last` is None if head start has read that."""
        stored, earlier = failed.shard.stored, self._failed_checks.get(failed)
        await self.sources.versions.probe(stored)
        self._failed_checks[failed] = found = failed.tally.values()
        damage = self._verifier.mismatch(stored, failed.check, twice=earlier == found)
        if earlier:
            raise damage.replace(f"{damage.problem} A second read did not match either.")
        numbers = {self._first_of[stored] + number for number in failed.pieces}
        if numbers & (self._handed | self.schedule.reading - {last}) or not self._verifier.start_over(failed):
            problem = f"{damage.problem} That showed too late to read them again."
            raise damage.replace(problem, f"{_TOO_LATE} If it happens again: {damage.remedy}")
        note_retry(damage, self._store.progress)
        self.ahead.forget(numbers)
        self.on(Forgotten(sorted(numbers)))

    async def _goes_on_offline(
        self, cache: NodeCache, shards: list[ShardPlan], ranges: Mapping[str, list[Range]]
    ) -> bool:
        """Whether the cache has all that is wanted, and the store is down. A demand may need its CRCs."""

        def has_all() -> bool:
            for shard in shards:
                wanted = [shard.pieces[n] for n in overlapping(shard.pieces, ranges[shard.stored.key])]
                if not all(map(cache.has, needed_offline(cache, self._plan.evidence, shard.pieces, wanted))):
                    return False
            return True

        async with self._admitting:
            if new := [shard for shard in shards if shard.path not in self._admitted]:
                await in_thread(lambda: cache.admit([shard.pieces for shard in new]))
                self._admitted.update(shard.path for shard in new)
                evidence = self._plan.evidence
                if (evidence and evidence.demands and not evidence.method) or not await in_thread(has_all):
                    return False
                if not self.is_offline and (
                    cause := await outage_cause(self._store.probe(shards[0].stored), self._store)
                ):
                    report_outage(self._plan.manifest.source, cause, self._store.progress)
                    self.is_offline = True
        return self.is_offline
