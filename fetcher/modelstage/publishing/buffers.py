"""Reads files part by part through a fixed amount of memory, whatever their size and number."""

import asyncio
import contextlib
import mmap
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable

from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Store
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel

SMALLEST_PART = 16 * MIB
_MOST_PARTS = 10_000  # Of one upload to S3.
_MEMORY = 256 * MIB


class Buffers:
    """Each holds one part. They are used again, because fresh memory costs more than hashing it does."""

    def __init__(self, largest_file: int) -> None:
        self.part_size = max(SMALLEST_PART, -(-largest_file // (_MOST_PARTS * MIB)) * MIB)
        self.count = max(1, _MEMORY // self.part_size)
        self._free: list[memoryview] = []
        self._turns = asyncio.Semaphore(self.count)

    def parts_in(self, size: int) -> int:
        return max(1, -(-size // self.part_size))

    async def read(
        self,
        store: Store,
        stored: StoredObject,
        in_order: Callable[[memoryview], Awaitable[None]],
        then: Callable[[int, memoryview], Awaitable[None]],
    ) -> None:
        """Several parts are read at once. Each goes to `in_order` in its turn, and on to `then` by number."""
        count = self.parts_in(stored.size)
        unclaimed, numbers = count, iter(range(count))
        passed: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        passed[-1].set()

        async def lane() -> None:
            nonlocal unclaimed
            while unclaimed:
                unclaimed -= 1
                async with self._take() as buffer:
                    # Only now, so that no part waits for an earlier one that has no buffer.
                    number = next(numbers)
                    start = number * self.part_size
                    data = buffer[: stored.size - start]
                    await store.read_into(stored, data, start)
                    await passed[number - 1].wait()
                    del passed[number - 1]
                    await in_order(data)
                    passed[number].set()
                    await then(number, data)

        await gather_or_cancel(lane() for _ in range(min(count, self.count)))

    @contextlib.asynccontextmanager
    async def _take(self) -> AsyncIterator[memoryview]:
        async with self._turns:
            buffer = self._free.pop() if self._free else memoryview(_allocate(self.part_size))
            yield buffer
            self._free.append(buffer)  # Not after a failure: a thread may still be writing to it.


def _allocate(size: int) -> mmap.mmap:
    """A page takes memory only once it is written."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
