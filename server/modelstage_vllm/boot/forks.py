"""Guards each fork that vLLM makes for an engine or a worker, and tidies up in the child."""

import contextlib
import gc
import os
import signal
import socket
import stat
import sys
from types import FrameType

from vllm.platforms import current_platform

from modelstage.commands.lifecycle import exit_now
from modelstage.status.logs import log
from modelstage_vllm.boot import hazards, process, steps
from modelstage_vllm.boot.method import method

LAUNCHING_PACKAGES = ("vllm.v1.engine.", "vllm.v1.executor.")


def watch_forks(address: str) -> None:
    """`address` is the API server's port or socket file. Forked processes inherit these hooks."""
    child: str | None = None

    def before() -> None:
        nonlocal child
        if child := _name_of_child(sys._getframe().f_back):
            _prepare_parent(child)

    def in_child() -> None:
        if child:
            _prepare_child(child, address)

    os.register_at_fork(before=before, after_in_child=in_child)


def _name_of_child(frame: FrameType | None) -> str | None:
    """None for a fork that vLLM or a library would have made without us."""
    child = frame.f_locals.get("process_obj") if frame else None
    while frame and frame.f_globals.get("__package__") == "multiprocessing":
        frame = frame.f_back
    ours = child and frame and frame.f_globals.get("__name__", "").startswith(LAUNCHING_PACKAGES)
    return str(child.name) if child and ours else None


def _prepare_parent(child: str) -> None:
    # Whatever vLLM has imported since the choice may have changed things. Nothing can call a fork off from
    # here, so this process ends, and the supervisor starts vLLM again.
    if why := hazards.forbids_fork():
        log.error("fork_refused", process=child, why=why)
        steps.blame("fork")
        exit_now(1)
    process.end_openmp_threads()
    gc.freeze()


def _prepare_child(name: str, address: str) -> None:
    steps.begin_in_child("fork", name)
    signal.set_wakeup_fd(-1)  # Or the API server's event loop would take this process's signals for its own.
    _release_socket(address)
    if method.chosen == "mixed":
        method.chosen = "spawn"
        method.export()
    if name.startswith(steps.WORKER_PROCESS) and current_platform.is_cpu():
        from modelstage_vllm.boot.cpu import bind_worker

        bind_worker()


def _release_socket(address: str) -> None:
    """While a child held the API server's socket, clients would hang on a server that has stopped."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as copy:
                bound = copy.getsockname()
            if str(bound[1] if isinstance(bound, tuple) else bound) == address:
                # Replaced, since the object that owns this number may yet close it.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
