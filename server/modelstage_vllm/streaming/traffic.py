"""What the kernel sees of the streamer's reads. The streamer itself reports only whole ranges."""

import contextlib
import os
import time
from pathlib import Path

_NETWORK_THREAD = b"AwsEventLoop"  # How the AWS SDK names the threads that read its connections.


class Traffic:
    """Counts from the moment that it is made."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._read = _bytes_read_by_thread()
        self._sockets = _sockets()
        self._opened = self._closed = 0

    @property
    def measurable(self) -> bool:
        """Some sandboxes keep no such counts."""
        return any(self._read.values())

    def sample(self) -> None:
        """Call often: a connection is noticed only if it is open during a call."""
        before, self._sockets = self._sockets, _sockets()
        self._opened += len(self._sockets - before)
        self._closed += len(before - self._sockets)

    @property
    def reconnections(self) -> int:
        return min(self._opened, self._closed)

    def received(self) -> int:
        return sum(count - self._read.get(thread, 0) for thread, count in _bytes_read_by_thread().items())


def _bytes_read_by_thread() -> dict[str, int]:
    counts = {}
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # It may have ended.
                if (thread / "comm").read_bytes().startswith(_NETWORK_THREAD):
                    fields = dict(line.split(":") for line in (thread / "io").read_text().splitlines())
                    counts[thread.name] = int(fields.get("rchar", 0))
    return counts


def _sockets() -> set[str]:
    targets = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):  # It may have been closed.
                targets.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {target for target in targets if target.startswith("socket:")}
