"""What /proc shows of processes. Any of them may end in the middle of a look, and then shows nothing."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

# ENOENT if it ended before the path was looked up. Afterwards, files give ESRCH and links give EACCES.
_ENDED = FileNotFoundError, ProcessLookupError, PermissionError


def read(pid: int, name: str) -> str:
    with contextlib.suppress(*_ENDED):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def numbers_in(folder: str) -> list[int]:
    """Processes, threads or descriptors."""
    with contextlib.suppress(*_ENDED):
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    return []


def command_of(pid: int) -> str:
    return read(pid, "cmdline").replace("\0", " ")


def is_gone(pid: int) -> bool:
    """One that has only to be waited for counts as gone."""
    return _status(pid)[0] in "ZX"


def parent_of(pid: int) -> int:
    return int(_status(pid)[1])


def descendants(pid: int) -> list[int]:
    """Parents come first."""
    children: dict[int, list[int]] = {}
    for each in numbers_in("/proc"):
        children.setdefault(parent_of(each), []).append(each)
    found = list(children.get(pid, []))
    for child in found:
        found += children.get(child, [])
    return found


def running(program: str, parent: int) -> list[int]:
    """The descendants that have this in their command line."""
    return [pid for pid in descendants(parent) if program in command_of(pid)]


def open_files(pid: int) -> dict[int, str]:
    """By descriptor."""
    found = {}
    for descriptor in numbers_in(f"/proc/{pid}/fd"):
        with contextlib.suppress(*_ENDED):
            found[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return found


def memfd_bytes(pids: Iterable[int], name: str = "") -> int:
    """The memory of the memfds that these processes have open. Each counts once."""
    sizes = {}
    for pid in pids:
        for descriptor, target in open_files(pid).items():
            if target.startswith(f"/memfd:{name}"):
                with contextlib.suppress(*_ENDED):
                    status = os.stat(f"/proc/{pid}/fd/{descriptor}")
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _status(pid: int) -> list[str]:
    """Its state and its parent come first. One that has ended is dead, and has no parent."""
    return read(pid, "stat").rpartition(")")[2].split() or ["X", "0"]
