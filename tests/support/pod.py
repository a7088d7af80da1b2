"""What a pod gives its containers, made from namespaces and cgroups: volumes and limits."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.process import http, wait_until


@contextlib.contextmanager
def memory_volume() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="test-") as folder:
        yield Path(folder)


def with_read_only(folder: Path, command: list[object]) -> list[object]:
    """The command, seeing `folder` as a read-only mount."""
    return _after_mounting([f"--bind -o ro {quote(str(folder))} {quote(str(folder))}"], command)


def with_own_folders(folders: list[Path], command: list[object]) -> list[object]:
    """The command, seeing each folder as an empty one that nobody else sees."""
    return _after_mounting([f"-t tmpfs none {quote(str(folder))}" for folder in folders], command)


def with_processors(count: int, scratch: Path, command: list[object]) -> list[object]:
    """The command, on a machine that seems to have so many."""
    (online := scratch / "online").write_text(f"0-{count - 1}\n")
    return _after_mounting([f"--bind {quote(str(online))} /sys/devices/system/cpu/online"], command)


def _after_mounting(mounts: list[str], command: list[object]) -> list[object]:
    script = " && ".join([*(f"mount {mount}" for mount in mounts), 'exec "$@"'])
    as_root = ["--map-root-user"] if os.getuid() else []
    return ["unshare", "--mount", *as_root, "sh", "-c", script, "-", *command]


class MemoryLimit:
    """A memory cgroup below our own. It takes root and cgroup v1; elsewhere the test is skipped."""

    def __init__(self, limit: int) -> None:
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        ours = next((path for _, controllers, path in lines if controllers == "memory"), None)
        if ours is None or not os.access(parent := f"/sys/fs/cgroup/memory{ours}", os.W_OK):
            pytest.skip("needs a writable v1 memory cgroup")
        self._folder = Path(tempfile.mkdtemp(dir=parent, prefix="test-"))
        (self._folder / "memory.limit_in_bytes").write_text(str(limit))

    def leave_free(self, size: int) -> None:
        """Lower the limit to this much above what cannot be reclaimed."""
        stat = dict(map(str.split, (self._folder / "memory.stat").read_text().splitlines()))
        cache = int(stat["inactive_file"]) + int(stat["active_file"])
        used = int((self._folder / "memory.usage_in_bytes").read_text()) - cache
        (self._folder / "memory.limit_in_bytes").write_text(str(used + size))

    def around(self, command: list[object]) -> list[object]:
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self._folder / "cgroup.procs", *command]

    def __enter__(self) -> "MemoryLimit":
        return self

    def __exit__(self, *_: object) -> None:
        wait_until(lambda: not (self._folder / "cgroup.procs").read_text())
        self._folder.rmdir()


def samples(text: str) -> dict[str, float]:
    """Our series in an exposition, as {"phase/loading": 1.0, "staged": 1.0}. None may come twice."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("modelstage_"):
                name = "/".join([sample.name.removeprefix("modelstage_"), *sample.labels.values()])
                assert name not in found
                found[name] = sample.value
    return found


def scrape(port: int) -> dict[str, float]:
    status, text = http(f"http://127.0.0.1:{port}/metrics")
    return samples(text) if status == 200 else {}
