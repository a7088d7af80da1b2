"""Records each step of the boot, and what a failure was due to. It starts no thread: these processes fork."""

import functools
import logging
import multiprocessing
import os
import sys
import time
from types import TracebackType
from typing import Literal

from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage_vllm.boot.wording import describe, masked

# How the names of vLLM's processes begin.
ENGINE_PROCESS = "EngineCore"
WORKER_PROCESS = "VllmWorker"
FAILURE_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
CHAIN_SECONDS = 30.0
"""Errors that are closer together than this have one cause."""
_SURVIVED = ("Invocation of", "Unexpected error pre-processing")  # Only that call or request fails.


def begin(step: str) -> None:
    _progress(os.getpid()).begin_boot_step(step)


def begin_in_child(started_by: str, name: str | None = None) -> None:
    """Call first in a new process. Only the engine and the workers are steps."""
    name = name or multiprocessing.current_process().name
    for process, step in ((ENGINE_PROCESS, "engine"), (WORKER_PROCESS, "workers")):
        if name.startswith(process):
            _progress(os.getpid()).booted_by(started_by)
            begin(step)
            listen_for_errors()


def blame(cause: Literal["fork", "settings"]) -> None:
    """Tell the supervisor whether the failure that follows is the `fork`'s or the `settings`'."""
    _progress(os.getpid()).blame_boot_on(cause)


def note_error(text: str) -> None:
    """Errors come in chains, of which the first is the cause."""
    progress = _progress(os.getpid())
    earlier = progress.snapshot().cause
    if not earlier or time.monotonic() - earlier.at > CHAIN_SECONDS:
        progress.vllm_said(masked(text, sys.argv[1:]))


@functools.cache
def listen_for_errors() -> None:
    """Keep vLLM's errors for the supervisor, which puts the cause in the pod's termination message."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        note_error(describe(error))
        earlier(kind, error, traceback)

    sys.excepthook = hook
    for logger in FAILURE_LOGGERS:
        logging.getLogger(logger).addFilter(_note_logged)


def _note_logged(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if record.levelno >= logging.ERROR and not str(record.msg).startswith(_SURVIVED):
        note_error(describe(error) if error else record.getMessage())
    # vLLM refuses a model that does not fit with one of these. It would do so again after a spawn.
    if isinstance(error, ValueError) or type(error).__name__ == "OutOfMemoryError":
        blame("settings")
    return True


@functools.cache
def _progress(pid: int) -> Progress:
    return Progress(Options.read().state_dir, f"boot-{pid}", background=False)
