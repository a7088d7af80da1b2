"""Forking on the CPU, where vLLM insists on spawning.

It has two reasons: a worker gets libraries through LD_PRELOAD, and OpenMP pins each of its threads to a core.
Both are read when a process starts, so the workers are forked only where they lose neither.
"""

import os
import re
from typing import Any

import torch._inductor.config
from vllm import envs
from vllm.platforms.cpu import CpuPlatform

from modelstage_vllm.boot import process
from modelstage_vllm.boot.method import method

# vLLM sets one of these around each worker's start, by the OpenMP library in use.
BINDING_VARIABLES = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES")


class ForkingCpuPlatform(CpuPlatform):  # type: ignore[misc]
    """vLLM's CPU platform, except that it leaves the start method to the fast boot."""

    can_fork = True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        if method.asked == "auto" and method.chosen == "fork" and (why := _lost_by_a_fork(vllm_config)):
            parallel = vllm_config.parallel_config
            engine_starts_workers = (
                parallel.distributed_executor_backend == "mp" and not parallel.node_rank_within_dp
            )
            method.choose("mixed" if engine_starts_workers else "spawn", why)
        method.export()
        # A spawned worker reads this from a variable that vLLM has only just set.
        torch._inductor.config.cpp.dynamic_threads = True


def bind_worker() -> None:
    """In a forked worker, whose OpenMP has read its variables long ago. For one core, this is the same."""
    places = next(filter(None, map(os.environ.get, BINDING_VARIABLES)), None)
    if places and envs.VLLM_CPU_OMP_THREADS_BIND != "nobind":
        cores = set(map(int, re.findall(r"\d+", places)))
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))


def _lost_by_a_fork(vllm_config: Any) -> str | None:
    from vllm.utils.ompmultiprocessing import OMPProcessManager

    for library in os.environ.get("LD_PRELOAD", "").replace(":", " ").split():
        if not process.is_loaded(library):
            return f"only a spawned worker preloads {library}; put it in LD_PRELOAD to fork"
    if vllm_config.parallel_config.distributed_executor_backend != "mp":
        return None  # vLLM binds only workers that have a process of their own.
    try:
        if all(len(cores) == 1 for cores in OMPProcessManager(vllm_config).cpu_lists):
            return None
    except AssertionError:
        pass  # With data parallelism only an engine can tell. It also reports a mistake.
    return "only a spawned worker pins each OpenMP thread to a core"
