"""Records each step of the boot, and tells the supervisor what a failure was due to.

It starts no thread, because these processes fork. Values that vLLM's errors only echo are left out, since
they may be secrets.
"""

import functools
import logging
import multiprocessing
import os
import re
import sys
import traceback
from types import TracebackType

from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.system.redaction import SECRET_NAME, remember_secrets, safe_text
from modelstage_vllm.engine.channel import Event, tell
from modelstage_vllm.engine.flags import Flags

_ECHOES = re.compile(
    r"\[type=\w+, input_value=.*?input_type=\w+\]|For further information visit \S+"  # pydantic's.
    r"|(?<=Value ).*(?=cannot be converted)",
    re.DOTALL,
)
_SECRET_VALUES = re.compile(rf"""({SECRET_NAME}["']?(?:: ?|=)["'])[^"']+|(://[^\s?]*\?)\S+""", re.IGNORECASE)
_UNRECOGNIZED = "unrecognized arguments:"
_FLAG = re.compile(r"(?<!\S)(?:--[A-Za-z][\w.-]*|-[A-Za-z]{1,4}\b(?![.-]))")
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
        tell(Event.SETTINGS_AT_FAULT)
    return True


@functools.cache
def _progress(pid: int) -> Progress:
    return Progress(Options.read().state_dir, f"boot-{pid}", background=False)


def masked(text: str, arguments: list[str]) -> str:
    """Without the secrets of this process's variables and of vLLM's `arguments`, or anything named as one."""
    flags = Flags(arguments)
    remember_secrets(*(flags.values("api-key") or ()), flags.value("hf-token"))
    remember_secrets(*(value for name, value in os.environ.items() if re.search(f"(?i){SECRET_NAME}$", name)))
    return safe_text(_SECRET_VALUES.sub(r"\1\2***", text))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {_one_line(str(error))}".removesuffix(": ")


def complaint_of(ending: SystemExit) -> str | None:
    """What argparse has printed before it exited. The exception itself carries only a number."""
    if isinstance(ending.code, str):
        return _one_line(ending.code)
    for frame, _ in traceback.walk_tb(ending.__traceback__):
        if frame.f_globals.get("__name__") == "argparse" and frame.f_code.co_name == "error":
            message = str(frame.f_locals.get("message"))
            if message.startswith(_UNRECOGNIZED):
                return f"{_UNRECOGNIZED} {' '.join(_FLAG.findall(message)) or 'a value without a flag'}"
            return _one_line(re.sub(rf"({_FLAG.pattern})=\S+", r"\1", message))
    return None


def _one_line(text: str) -> str:
    return " ".join(_ECHOES.sub("", text).split())
