"""The memory, cores and open files that this process may really use, in a container or outside one."""

import contextlib
import errno
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

LOW_MEMORY = 32 << 20
"""With less headroom than this, what was fetched ahead is given back."""
_ENOUGH = 65535  # A hard limit can be a billion, and some programs close every possible descriptor in turn.
_ROOT = Path("/")
_FREE_RUN_SHARE = 0.15  # Of the available memory, with the kernel's default ratios.
_MARGIN = 0.85


def file_limit() -> int:
    """Every connection counts against it too."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_file_limit() -> None:
    """Take what the hard limit allows. Only for a process that is ours: a library leaves it to its caller."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH)), hard))


def free_descriptors() -> int:
    """How many more files and connections this process can open."""
    try:
        return max(0, file_limit() - len(os.listdir("/proc/self/fd")) + 1)  # The listing itself takes one.
    except OSError as error:
        if is_out_of_descriptors(error):
            return 0
        raise


def is_out_of_descriptors(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def machine_available(root: Path = _ROOT) -> int:
    return _counters(root / "proc/meminfo")["MemAvailable:"] * 1024


def memory_headroom(root: Path = _ROOT) -> int:
    """Bytes that can still be taken before the tightest cgroup limit (v1 or v2) or the machine runs out."""
    room = [machine_available(root)]
    for group in _cgroups("memory", root):
        stat = _counters(group / "memory.stat")
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _read(group / limit_file), _read(group / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                # The kernel drops file pages before it kills. Pages of a tmpfs are not among them.
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                room.append(int(limit) - int(usage) + cache)
    return max(0, min(room))


def writes_are_piling_up(root: Path = _ROOT) -> bool:
    """Whether so much waits for the disks that the kernel will soon make writers wait too."""
    pages = _counters(root / "proc/vmstat")
    # It lets writers run free up to the middle between its two thresholds.
    free_run = (pages.get("nr_dirty_threshold", 0) + pages.get("nr_dirty_background_threshold", 0)) / 2
    if 0 < free_run * _MARGIN < pages.get("nr_dirty", 0) + pages.get("nr_writeback", 0):
        return True
    stats = (_counters(group / "memory.stat") for group in _cgroups("memory", root))
    ours = next(stats, {})  # A v2 cgroup has thresholds of its own.
    waiting = ours.get("file_dirty", 0) + ours.get("file_writeback", 0)
    return waiting > 0 and waiting > memory_headroom(root) * _FREE_RUN_SHARE * _MARGIN


def allowed_processors() -> set[int]:
    """Those of any of our threads, since OpenMP may have bound this one to a single core."""
    found = os.sched_getaffinity(0)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            found |= os.sched_getaffinity(int(thread))
    return found


def usable_cores(root: Path = _ROOT) -> int:
    cores = [len(allowed_processors())]
    for group in _cgroups("cpu", root):
        v1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or v1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores.append(math.ceil(int(quota) / int(period)))
    return min(cores)


def free_threads(root: Path = _ROOT) -> int:
    """How many more threads and processes the tightest cgroup allows."""
    counts = ((_read(group / "pids.max"), _read(group / "pids.current")) for group in _cgroups("pids", root))
    return min((int(most) - int(now) for most, now in counts if most.isdecimal()), default=sys.maxsize)


def is_memory_backed(path: Path) -> bool:
    """Whether the path, which need not exist yet, lies on a tmpfs."""
    path = path.resolve()
    kinds = {point: kind for _, point, kind, _ in _mounts(_ROOT)}  # A later mount hides an earlier one.
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), None) == "tmpfs"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our own cgroup folder for this controller, and each visible ancestor."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, ours = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for top, point, kind, flags in _mounts(root):
            if kind != ("cgroup" if controllers else "cgroup2") or (controllers and controller not in flags):
                continue
            # Without a cgroup namespace, a container sees its host-side name but only its own subtree.
            below = Path(ours).relative_to(top) if Path(ours).is_relative_to(top) else Path()
            for folder in (below, *below.parents):
                yield root / point.relative_to("/") / folder


def _mounts(root: Path) -> Iterator[tuple[Path, Path, str, list[str]]]:
    for line in _read(root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        top, point = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), p) for p in before.split()[3:5])
        yield Path(top), Path(point), after.split()[0], after.split()[-1].split(",")


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
