"""The time in records. It reads like the wall clock, which older releases expect, but it never steps."""

import contextlib
import functools
import time
from pathlib import Path


def _name_of_monotonic_clock() -> str:
    """It starts again with each boot, and a time namespace may shift it."""
    words = []
    for path in ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"):
        with contextlib.suppress(OSError):
            words += Path(path).read_text().split()
    return " ".join(words)


NAME = _name_of_monotonic_clock()
OFFSET = time.time() - time.monotonic()
"""What this process adds to the monotonic clock. One that starts after a step has another."""


def now() -> float:
    return time.monotonic() + OFFSET


@functools.lru_cache(maxsize=1024)
def from_wall_clock(moment: float) -> float:
    """A wall-clock time on our clock. The first answer is kept, since a later step would spoil it."""
    return moment + now() - time.time()
