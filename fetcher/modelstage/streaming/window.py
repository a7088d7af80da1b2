"""The window: anonymous shared memory, in which the reader gives each piece a place.

It has no name, so nothing else can write to it, and nothing is left of it after the last process that has it.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
from collections.abc import Sequence


class Window:
    """The lowest free place is used again, because a fresh page costs more than filling it does.

    Its length allows for every piece at once. Only the pages that have been written take memory. Places that
    are taken one after another lie side by side for `run` bytes, so that one request can fill them.
    """

    def __init__(self, sizes: Sequence[int], run: int = 0) -> None:
        # Head start may have a piece too, and free places may be too small for the piece at hand.
        self.length = 4 * sum(map(in_pages, sizes)) + in_pages(run + 1)
        self.descriptor = os.memfd_create("modelstage-window")
        os.ftruncate(self.descriptor, self.length)
        self._memory = mmap.mmap(self.descriptor, self.length)
        self._free = [(0, self.length)]
        self._run = run
        self._next = self._run_end = 0

    def view(self, address: int, size: int) -> memoryview:
        return memoryview(self._memory)[address : address + size]

    def take(self, size: int) -> int:
        """Returns the address, which is that of a page."""
        size = in_pages(size)
        if self._next + size > self._run_end:
            wanted = max(size, self._run)
            self._next = next(start for start, end in self._free if end - start >= wanted)
            self._run_end = self._next + wanted
        address, self._next = self._next, self._next + size
        number = bisect.bisect(self._free, (address, self.length)) - 1
        start, end = self._free[number]
        self._free[number : number + 1] = [(a, b) for a, b in ((start, address), (self._next, end)) if a < b]
        return address

    def give_back(self, address: int, size: int) -> None:
        end = address + in_pages(size)
        first = last = bisect.bisect(self._free, (address, end))
        if first and self._free[first - 1][1] == address:
            first -= 1
            address = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(address, end)]

    def free_unused_pages(self) -> None:
        """Only at the end: CUDA would go on reading the old pages of a range that a rank has pinned.

        A tensor that outlives the load would otherwise hold all of the window's memory.
        """
        for start, end in self._free:
            with contextlib.suppress(OSError):  # Some sandboxes cannot, and then free them with the window.
                self._memory.madvise(mmap.MADV_REMOVE, start, end - start)


def address_of(memory: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def copy(target: memoryview | mmap.mmap, source: memoryview | mmap.mmap) -> None:
    """Unlike an assignment, this lets other threads run."""
    ctypes.memmove(address_of(target), address_of(source), len(source))


def in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
