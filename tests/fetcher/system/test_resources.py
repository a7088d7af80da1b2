"""Limits as the kernel shows them. tests/server also runs under real ones."""

import os
from pathlib import Path

from modelstage.system.resources import is_memory_backed, memory_headroom, usable_cores
from testbed.checkpoints import write_files


def machine(root, cgroup, mounts, files):
    lines = "".join(f"1 1 0:1 {top} {point} rw - {kind} none {flags}\n" for top, point, kind, flags in mounts)
    proc = {
        "proc/meminfo": "MemAvailable: 1000 kB\n",
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": lines,
    }
    write_files({path: text.encode() for path, text in (proc | files).items()}, root)
    return root


def test_cgroup_v2_takes_the_tightest_ancestor_and_frees_only_file_pages(tmp_path):
    files = {
        "cg/pod/app/memory.max": "max",
        "cg/pod/app/memory.current": "100",
        "cg/pod/app/cpu.max": "50000 100000",
        "cg/pod/memory.max": "5000",
        "cg/pod/memory.current": "3000",
        "cg/pod/memory.stat": "shmem 1000\ninactive_file 300\nactive_file 20\n",
    }
    root = machine(tmp_path, "0::/pod/app\n", [("/", "/cg", "cgroup2", "rw")], files)
    assert (memory_headroom(root), usable_cores(root)) == (2320, 1)


def test_cgroup_v1_is_found_where_the_container_sees_only_its_own_subtree(tmp_path):
    mounts = [
        ("/kubepods/abc", "/cg/memory", "cgroup", "rw,memory"),
        ("/kubepods/abc", "/cg/cpu", "cgroup", "rw,cpu,cpuacct"),
    ]
    files = {
        "cg/memory/memory.limit_in_bytes": "9000",
        "cg/memory/memory.usage_in_bytes": "4000",
        "cg/memory/memory.stat": "total_inactive_file 500\n",
        "cg/cpu/cpu.cfs_quota_us": "100000",
        "cg/cpu/cpu.cfs_period_us": "100000",
    }
    root = machine(tmp_path, "4:memory:/kubepods/abc\n2:cpu,cpuacct:/kubepods/abc\n", mounts, files)
    assert (memory_headroom(root), usable_cores(root)) == (5500, 1)


def test_without_a_limit_the_machine_is_the_limit(tmp_path):
    root = machine(tmp_path, "0::/\n", [("/", "/cg", "cgroup2", "rw")], {"cg/cpu.max": "max 100000"})
    assert (memory_headroom(root), usable_cores(root)) == (1024_000, len(os.sched_getaffinity(0)))


def test_a_folder_yet_to_be_made_is_judged_by_its_mount():
    assert is_memory_backed(Path("/dev/shm/not/yet"))
    assert not is_memory_backed(Path("/proc/not/yet"))
