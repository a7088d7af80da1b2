"""Head start inside the reader: it keeps verified pieces in its own memory until the ranks come for them.

They pass through the window on their way in and out. That costs two copies, but private memory has huge
pages, which are far cheaper to get and to free, and the ranks then copy from the part that they have pinned.
"""

import asyncio
import contextlib
import mmap
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence

from modelstage.pieces.head_start import to_give_back
from modelstage.pieces.layout import Piece
from modelstage.status.logs import log
from modelstage.status.records import Origin
from modelstage.streaming.downloads import Quota
from modelstage.streaming.sources import Sources
from modelstage.streaming.verifier import InPool
from modelstage.streaming.window import Window, copy
from modelstage.system.resources import machine_available
from modelstage.system.tasks import gather_or_cancel

_MOST_READS = 2048
_TICK = 0.1


class ReadAhead:
    """Pieces go by their numbers. `is_sound` holds one at an address to the checks of its whole shard."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        window: Window,
        sources: Sources,
        is_sound: Callable[[int, int], Awaitable[bool]],
        in_pool: InPool,
    ) -> None:
        self.size = 0
        """The bytes that it keeps."""
        self._pieces, self._window, self._sources = pieces, window, sources
        self._is_sound, self._in_pool = is_sound, in_pool
        self._kept: dict[int, tuple[mmap.mmap, Origin]] = {}
        self._under_way: dict[int, asyncio.Event] = {}
        self._asked_for: set[int] = set()
        self._budget = 0  # What is left of it.
        self._is_awaited = True

    async def run(self, wants: Sequence[int], budget: int, at_once: int) -> None:
        """Until `stop`."""
        self._budget, left, quota = budget, iter(wants), Quota(at_once)

        async def work() -> None:
            for number in left:
                async with quota.take(size := self._pieces[number].size):
                    if number not in self._asked_for:
                        self._budget -= size
                        if self._budget < 0 or not self._is_awaited:
                            return
                        await self._read(number)

        async def fill() -> None:
            await gather_or_cancel(work() for _ in range(_MOST_READS))
            log.info("head_start_filled", bytes=self.size)

        await gather_or_cancel([fill(), self._watch_memory()])

    def stop(self, wanted: Container[int]) -> None:
        """No more ranks will come."""
        if self._is_awaited:
            self._is_awaited = False
            self.forget([number for number in self._kept if number not in wanted])

    async def take(self, number: int, address: int) -> Origin | None:
        """Move it into the window. None if it is not here, and it then never will be."""
        self._asked_for.add(number)
        if under_way := self._under_way.get(number):
            await under_way.wait()
        if number not in self._kept:
            return None
        memory, origin = self._kept.pop(number)
        self.size -= (size := len(memory))
        await self._in_pool(copy, self._window.view(address, size), memory)
        await self._in_pool(memory.close)
        return origin

    def forget(self, numbers: Iterable[int]) -> None:
        for memory, _ in [self._kept.pop(number) for number in numbers if number in self._kept]:
            self.size -= len(memory)
            self._in_pool(memory.close)

    async def _read(self, number: int) -> None:
        piece = self._pieces[number]
        self._under_way[number], address = asyncio.Event(), self._window.take(piece.size)
        origin = await self._sources.read(piece, address)
        memory = mmap.mmap(-1, piece.size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        await self._in_pool(copy, memory, self._window.view(address, piece.size))
        if await self._is_sound(number, address):
            self._kept[number] = memory, Origin.HEAD_START if origin is Origin.STORE else origin
            self.size += piece.size
        self._window.give_back(address, piece.size)
        self._under_way.pop(number).set()

    async def _watch_memory(self) -> None:
        """Pods without a limit share the node's memory, and must not take it all."""
        least = machine_available() // 2
        while self._is_awaited:
            if excess := to_give_back(self.size):
                most = self.size - excess
                for number in sorted(self._kept, reverse=True):
                    if self.size > most:
                        self.forget([number])
            if excess or machine_available() < least:
                self._budget = -1
            await asyncio.sleep(_TICK)
