"""Records each step of the boot, and tells what a failure was due to.

It starts no thread, because these processes fork.
"""

import functools
import logging
import multiprocessing
import os
import sys
from types import TracebackType
from typing import Literal

from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage_vllm.boot.wording import describe, masked
from modelstage_vllm.engine.channel import Event, tell

# How the names of vLLM's processes begin.
ENGINE_PROCESS = "EngineCore"
WORKER_PROCESS = "VllmWorker"
FAILURE_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_MAX_ERROR = 10_000
_SURVIVED = ("Invocation of", "Unexpected error pre-processing")  # Only that call or request fails.


def begin(step: str) -> None:
    _progress(os.getpid()).begin_boot_step(step)
    if step == "configure":
        tell(Event.READING_FLAGS)


def begin_in_child(started_by: str, name: str | None = None) -> None:
    """Call first in a new process. Only the engine and the workers are steps."""
    name = name or multiprocessing.current_process().name
    for process, step in ((ENGINE_PROCESS, "engine"), (WORKER_PROCESS, "workers")):
        if name.startswith(process):
            _progress(os.getpid()).booted_by(started_by)
            begin(step)
            if started_by == "fork":
                tell(Event.FORKED)
            listen_for_errors()


def blame(cause: Literal["fork", "settings"]) -> None:
    """Tell the supervisor whether the failure that follows is the `fork`'s or the `settings`'."""
    tell(Event.FORK_UNSAFE if cause == "fork" else Event.SETTINGS_AT_FAULT)


def note_error(text: str) -> None:
    tell(Event.VLLM_ERROR, masked(text, sys.argv[1:])[:_MAX_ERROR])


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
