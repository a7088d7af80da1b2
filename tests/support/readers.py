"""The processes that read a load's weights, as /proc shows them."""

import contextlib
from pathlib import Path

from testbed.process import descendants


def reading_processes(parent: int) -> list[int]:
    """Readers and their children, parents first."""
    found = []
    for pid in descendants(parent):
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_text()
            if "modelstage.streaming" in command or "streamer_process.py" in command:
                found.append(pid)
    return found


def window_bytes(pid: int) -> int:
    """The memory that the window takes which this process has open. It is 0 if it has none."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "modelstage-window" in str(descriptor.readlink()):
                return descriptor.stat().st_blocks * 512
    return 0


def private_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])
