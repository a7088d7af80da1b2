"""Records each step of the boot, and what a failure was due to. It starts no thread: these processes fork."""

import functools
import logging
import multiprocessing
import os
from typing import Literal

from modelstage.options import Options
from modelstage.status.progress import Progress

# How the names of vLLM's processes begin.
ENGINE_PROCESS = "EngineCore"
WORKER_PROCESS = "VllmWorker"
FAILURE_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


def begin(step: str) -> None:
    _progress(os.getpid()).begin_boot_step(step)


def begin_in_child(started_by: str, name: str | None = None) -> None:
    """Call first in a new process. Only the engine and the workers are steps."""
    name = name or multiprocessing.current_process().name
    for process, step in ((ENGINE_PROCESS, "engine"), (WORKER_PROCESS, "workers")):
        if name.startswith(process):
            _progress(os.getpid()).booted_by(started_by)
            begin(step)
            for logger in FAILURE_LOGGERS:
                logging.getLogger(logger).addFilter(_note_bad_settings)


def blame(cause: Literal["fork", "settings"]) -> None:
    """Tell the supervisor whether the failure that follows is the `fork`'s or the `settings`'."""
    _progress(os.getpid()).blame_boot_on(cause)


def _note_bad_settings(record: logging.LogRecord) -> bool:
    """vLLM refuses a model that does not fit with one of these. It would do so again after a spawn."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, ValueError) or type(error).__name__ == "OutOfMemoryError":
        blame("settings")
    return True


@functools.cache
def _progress(pid: int) -> Progress:
    return Progress(Options.read().state_dir, f"boot-{pid}", background=False)
