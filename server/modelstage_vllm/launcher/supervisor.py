"""Runs vLLM as a child process group, and finds out why it ended."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason
from modelstage.logs import log
from modelstage.options import Options
from modelstage.progress import Progress
from modelstage.records import FETCHER, SERVER, Record
from modelstage.status import error_of, first_final_failure, summarise

_TICK = 0.1
_SERVING_TICK = 1.0
_FAILED_LOAD_GRACE = 5.0
_MIN_SILENCE = 10.0
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Ending:
    code: int
    served: bool
    error: ModelstageError | None = None
    """What a loader recorded or the watchdog found."""


async def supervise(
    arguments: list[str],
    environment: Mapping[str, str],
    options: Options,
    progress: Progress,
    on_serving: Callable[[], None],
) -> Ending:
    """Return when vLLM has ended. If this is cancelled, vLLM is stopped first."""
    prctl = ctypes.CDLL(None).prctl
    child = subprocess.Popen(
        # -P: a file in the working directory must not stand in for one of vLLM's imports.
        [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        process_group=0,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),  # It must not outlive us on a GPU.
    )
    log.info("vllm_started", pid=child.pid)
    served, error, grace = False, None, options.grace_period
    try:
        while error is None and child.poll() is None:
            await asyncio.sleep(_SERVING_TICK if served else _TICK)
            if served:
                _reap_orphans(child)
                error = _recorded_failure({SERVER: progress.record})
                continue
            records = _of_this_run(progress)
            error = _recorded_failure(records) or _frozen_rank(records, options.timeout, progress)
            if (status := summarise(progress.everyone())).phase == "serving":
                served = True
                log.info("serving", phase_seconds=status.phase_seconds)
                on_serving()
        grace = min(grace, _FAILED_LOAD_GRACE)
    finally:
        await _stop(child, grace if served else min(grace, _FAILED_LOAD_GRACE))
    code = child.wait()
    return Ending(
        128 - code if code < 0 else code, served, error or _recorded_failure(_of_this_run(progress))
    )


def _of_this_run(progress: Progress) -> dict[str, Record]:
    return {name: record for name, record in progress.everyone().items() if name != FETCHER}


def _recorded_failure(records: Mapping[str, Record]) -> ModelstageError | None:
    failure = first_final_failure(records)
    return error_of(failure) if failure else None


def _frozen_rank(records: Mapping[str, Record], timeout: float, progress: Progress) -> ModelstageError | None:
    """A loader ends its own stalls. This is for one that cannot even say that it is waiting."""
    for record in records.values():
        silence = time.time() - record.updated
        if record.load and record.load.active and silence > max(timeout, _MIN_SILENCE):
            error = ModelstageError(
                Reason.STORE_STALLED,
                f"Rank {record.load.rank} has been frozen in its load for {silence:.0f} s.",
                "Check the node's memory pressure and the GPU driver's log, or raise --timeout.",
            )
            progress.failed(error)
            return error
    return None


async def _stop(child: "subprocess.Popen[bytes]", grace: float) -> None:
    """SIGTERM for vLLM, which stops its own workers; then SIGKILL for whatever is left of the group."""
    deadline = time.monotonic() + grace
    try:
        child.terminate()
        while child.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(_TICK / 2)
    finally:  # A second signal skips the wait.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _reap_orphans(child: "subprocess.Popen[bytes]") -> None:
    """As a container's first process, we inherit every process whose parent has gone."""
    with contextlib.suppress(ChildProcessError):
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != child.pid:
            os.waitpid(ended.si_pid, 0)
