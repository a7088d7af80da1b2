"""The processes that read a load's weights, as /proc shows them."""

from testbed import procfs


def reading_processes(parent: int) -> list[int]:
    """Readers and their children, parents first."""
    commands = ((pid, procfs.command_of(pid)) for pid in procfs.descendants(parent))
    return [pid for pid, text in commands if "modelstage.streaming" in text or "streamer_process.py" in text]


def window_bytes(*pids: int) -> int:
    """The memory of the windows that these processes have open."""
    return procfs.memfd_bytes(pids, "modelstage-window")


def private_bytes(pid: int) -> int:
    return 1024 * int(procfs.read(pid, "status").partition("RssAnon:")[2].split()[0])
