"""Holds each piece to its checks, once for all ranks, in the very memory from which they take it.

A digest list has checks for each piece, so a damaged one is read again before anybody gets it. A store's CRC
or a signature covers a whole shard, and is settled only when the last of its pieces has come.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import CRCS, Check, check_of, first_failed, tally_for
from modelstage.integrity.evidence import Evidence, no_evidence
from modelstage.model.listing import StoredObject
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import Piece, Range, overlapping
from modelstage.pieces.outage import forget_checksum, store_checksum
from modelstage.status.records import NO_CHECK
from modelstage.stores.interface import Store
from modelstage.streaming.plan import Plan, ShardPlan

InPool = Callable[..., Awaitable[Any]]
"""Calls a function with these arguments in another thread."""


class WideCheck:
    """One that covers more than a piece. `pieces` are their numbers in the shard."""

    def __init__(self, shard: ShardPlan, check: Check) -> None:
        self.shard = shard
        self.check = check
        self.pieces = overlapping(shard.pieces, [(check.start, check.end)])
        self.has_passed = False
        self.start_over()

    def start_over(self) -> None:
        self.tally = tally_for(self.check)
        if header := self.shard.header[self.check.start : self.check.end]:
            self.tally.add(self.check.start, header)
        self.added = {self.shard.pieces[number].offset: asyncio.Event() for number in self.pieces}
        self.missing = len(self.pieces)

    async def add(self, piece: Piece, data: memoryview, in_pool: InPool) -> Check | None:
        """A CRC returns that of the piece alone."""
        earlier = self.pieces[0] < (number := overlapping(self.shard.pieces, [(piece.offset, piece.end)])[0])
        if earlier and self.check.algorithm not in CRCS:  # A hash takes its bytes in order.
            await self.added[self.shard.pieces[number - 1].offset].wait()
        start, end = max(self.check.start, piece.offset), min(self.check.end, piece.end)
        part = data[start - piece.offset : end - piece.offset]
        alone: Check | None = await in_pool(self.tally.add, start, part)
        self.added[piece.offset].set()
        self.missing -= 1
        return alone


@dataclass
class _Shard:
    """What is known of one, once a rank has asked for it."""

    plan: ShardPlan
    method: str = NO_CHECK
    wide: list[WideCheck] = field(default_factory=list)
    seen: dict[int, Check] = field(default_factory=dict)
    """By offset, what each piece hashed to when the wide checks took it. A second read must give the same."""


class Verifier:
    """Call `prepare` for a shard before anything else."""

    def __init__(self, plan: Plan, store: Store, cache: NodeCache | None, in_pool: InPool) -> None:
        self._evidence = plan.evidence
        self._store = store
        self._cache = cache
        self._in_pool = in_pool
        self._shards = {shard.stored: _Shard(shard) for shard in plan.shards}
        self._prepared: dict[StoredObject, asyncio.Task[None]] = {}

    async def prepare(self, stored: StoredObject, ranges: list[Range], *, offline: bool) -> list[int]:
        """The numbers of the shard's pieces that hold these bytes, or that a check of them needs."""
        shard = self._shards[stored]
        if self._evidence and (ranges or shard.plan.checks):
            if stored not in self._prepared:
                self._prepared[stored] = asyncio.create_task(
                    self._find_checks(shard, self._evidence, offline)
                )
            await asyncio.shield(self._prepared[stored])
        # Even where no tensor is wanted, only a signature's check shows that the header is right to say so.
        # A piece may lie in two checks, so one that is open needs all the others.
        if (ranges or shard.plan.checks) and not all(each.has_passed for each in shard.wide):
            return list(range(len(shard.plan.pieces)))
        return overlapping(shard.plan.pieces, ranges)

    def method(self, stored: StoredObject) -> str:
        """Once all of the pieces that `prepare` has named have been added."""
        assert all(each.has_passed for each in self._shards[stored].wide)
        return self._shards[stored].method

    async def failed_check(self, piece: Piece, data: memoryview) -> Check | None:
        """Of those that the piece can be held to by itself."""
        seen = self._shards[piece.stored].seen.get(piece.offset)
        if not (checks := [seen] if seen else piece.checks):
            return None
        failed: Check | None = await self._in_pool(first_failed, checks, [data], piece.offset)
        return failed

    async def add(self, piece: Piece, data: memoryview) -> WideCheck | None:
        """To the wide checks that cover it. Returns one that this has completed, and that has failed."""
        shard = self._shards[piece.stored]
        wide = [each for each in shard.wide if piece.offset in each.added]
        if not (waiting := [each for each in wide if not each.added[piece.offset].is_set()]):
            return None
        if wide[0].check.algorithm not in CRCS:
            shard.seen[piece.offset] = await self._in_pool(check_of, data, piece.offset)
        for each in waiting:
            if alone := await each.add(piece, data, self._in_pool):
                shard.seen[piece.offset] = alone
            if not each.missing:
                each.has_passed = each.tally.passed()
                if not each.has_passed and await self._is_damage(shard, each.check):
                    return each
        return None

    def start_over(self, failed: WideCheck) -> bool:
        """False if another check has taken some of its pieces, and would miss that they change."""
        shard = self._shards[failed.shard.stored]
        if any(other is not failed and failed.added.keys() & other.added.keys() for other in shard.wide):
            return False
        shard.seen = {offset: seen for offset, seen in shard.seen.items() if offset not in failed.added}
        failed.start_over()
        return True

    def mismatch(self, stored: StoredObject, check: Check, *, twice: bool = False) -> ModelstageError:
        assert self._evidence
        where, uri, path = (
            self._store.describe(stored.key),
            self._store.uri(stored.key),
            self._shards[stored].plan.path,
        )
        return self._evidence.mismatch(where, check, uri=uri, path=path, twice=twice)

    async def _find_checks(self, shard: _Shard, evidence: Evidence, offline: bool) -> None:
        plan, checks = shard.plan, shard.plan.checks
        if evidence.method:
            shard.method = evidence.method
        elif crc := await store_checksum(self._store, self._cache, plan.pieces[0], offline):
            checks, shard.method = [crc], crc.algorithm
        elif evidence.demands:
            raise no_evidence([plan.stored.key])
        shard.wide = [WideCheck(plan, check) for check in checks]
        for each in shard.wide:
            each.has_passed = not each.pieces and each.tally.passed()  # It lies within the header.
            if not (each.pieces or each.has_passed):
                raise self.mismatch(plan.stored, each.check)

    async def _is_damage(self, shard: _Shard, check: Check) -> bool:
        """False if the check itself turns out to be wrong. Raises if the staged header is to blame."""
        plan = shard.plan
        if not await self._store.stands_by(plan.stored, check):
            if self._cache:
                forget_checksum(self._cache, plan.pieces[0], check)
            if self._evidence and self._evidence.demands:
                raise no_evidence([plan.stored.key])
            shard.method, shard.wide = NO_CHECK, []
            return False
        for number in overlapping(plan.pieces, [(check.start, check.end)]) if self._cache else ():
            assert self._cache
            self._cache.discard(plan.pieces[number])
        if (
            check.start < len(plan.header)
            and await self._store.read(plan.stored, 0, len(plan.header)) != plan.header
        ):
            damage = self.mismatch(plan.stored, check)
            problem = f"{damage.problem} Its staged header is not the one in the store."
            raise damage.replace(problem, "Recreate the pod, or stage into an empty directory.")
        return True
