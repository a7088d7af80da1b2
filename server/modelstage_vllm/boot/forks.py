"""When a fork is safe, the guard around each that vLLM makes, and the one in which we inspect a model.

Each reason not to fork is a phrase for the log. tests/contract holds what they say of vLLM.
"""

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import stat
import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import ParallelConfig
from vllm.config.vllm import DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES
from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo
from vllm.platforms import current_platform
from vllm.platforms.interface import in_wsl
from vllm.utils import numa_utils

from modelstage.commands.lifecycle import exit_now
from modelstage.status.logs import log
from modelstage.system.tasks import THREAD_PREFIX
from modelstage_vllm.boot import process, steps
from modelstage_vllm.boot.method import method
from modelstage_vllm.engine.channel import Event, tell
from modelstage_vllm.engine.flags import Flags

_CHILD_SECONDS = 120.0
_CONNECTOR = "a connector may start native threads or CUDA before the fork"
_NUMA = "only a spawned process can be bound"
SPAWNING_FLAGS = {
    "numa-bind": _NUMA,
    "numa-bind-nodes": _NUMA,
    "numa-bind-cpus": _NUMA,
    "data-parallel-multi-port-external-lb": "each of its servers would fork out of our sight",
    "grpc": "gRPC does not survive a fork",
    "otlp-traces-endpoint": "the exporter of traces does not survive a fork",
    "kv-transfer-config": _CONNECTOR,
    "ec-transfer-config": _CONNECTOR,
    "kv-offloading-size": _CONNECTOR,
}
FORKING_VALUES = {
    "distributed-executor-backend": ("mp", "uni"),
    "data-parallel-backend": ("mp",),
    "mm-tensor-ipc": ("direct_rpc",),
}

# vLLM 0.32 turns this on for some models while it configures itself, for its children to read when they
# import attention. Our loader has imported that before, so a forked worker would capture wrong CUDA graphs.
GRAPH_BREAKS = "VLLM_USE_BREAKABLE_CUDAGRAPH"
_IMPORTED_WITHOUT_BREAKS = eager_break_during_capture(len) is len
TOO_LATE_FOR_BREAKS = f"this vLLM sets {GRAPH_BREAKS} too late for a forked worker"
LAUNCHING_PACKAGES = ("vllm.v1.engine.", "vllm.v1.executor.")


def forbids_fork() -> str | None:
    """What rules a fork out, whoever asks for it."""
    if process.cuda_is_initialised():
        return "the CUDA driver is initialised"
    if ours := [name for name in process.other_threads() if name.startswith(THREAD_PREFIX)]:
        return f"the thread {ours[0]} is running"
    if _IMPORTED_WITHOUT_BREAKS and envs.VLLM_USE_BREAKABLE_CUDAGRAPH:
        return TOO_LATE_FOR_BREAKS
    return None


def architectures_that_miss_breaks() -> frozenset[str] | None:
    """Those for which vLLM is going to set GRAPH_BREAKS too late. None if it may do so for any."""
    if not _IMPORTED_WITHOUT_BREAKS or GRAPH_BREAKS in os.environ:
        return frozenset()
    return None if envs.VLLM_BATCH_INVARIANT else frozenset(DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES)


def is_known_platform() -> bool:
    """On any other, there is no telling whether an import has opened the device."""
    return bool(current_platform.is_cuda() or current_platform.is_cpu())


def discourages_fork(flags: Flags) -> str | None:
    """What makes `auto` spawn: the fork is not known to be safe, or serving would be slower after it."""
    if not is_known_platform():
        return f"a fork is not known to be safe on {type(current_platform).__name__}"
    if current_platform.is_cpu() and not getattr(current_platform, "can_fork", False):
        return f"{type(current_platform).__name__} always spawns"
    if in_wsl():
        return "NVML does not survive a fork on WSL"
    if threads := process.other_threads():
        return f"the thread {threads[0]} is running, and a forked process would lack it"
    if envs.VLLM_ENABLE_CUDA_COMPATIBILITY:
        return "only a spawned process finds the libraries of VLLM_ENABLE_CUDA_COMPATIBILITY"
    for name, why in SPAWNING_FLAGS.items():
        if flags.has(name):
            return f"--{name} is set, and {why}"
    for name, values in FORKING_VALUES.items():
        if flags.value(name) not in (None, *values):
            return f"--{name} is {flags.value(name)}"
    if _binds_by_default(flags):
        return (
            f"vLLM binds each worker to its GPU's NUMA node here, and {_NUMA}; --no-numa-bind turns that off"
        )
    return None


def _binds_by_default(flags: Flags) -> bool:
    """vLLM 0.35 does so unasked where it can, and silently does not after a fork."""
    undecided = ParallelConfig.numa_bind is None and not flags.has("no-numa-bind")
    if not undecided or not shutil.which("numactl"):
        return False
    return bool(numa_utils._is_auto_numa_available(verbose=False, require_unbound_process=True))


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
    if why := forbids_fork():
        log.error("fork_refused", process=child, why=why)
        tell(Event.FORK_UNSAFE)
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


class Inspection(NamedTuple):
    """What the child learnt."""

    info: Any
    hazard: str | None
    """Why a process that has imported the class should not fork."""


class ForkInspectedModel(_LazyRegisteredModel):  # type: ignore[misc]
    """An entry of vLLM's registry. A forked child learns what its class can do, and what importing it does.

    vLLM starts a whole interpreter for the first, because importing some classes initialises CUDA. Its
    registry still chooses the class, so plugins, drafts, --model-impl and --hf-overrides need no code here.
    """

    def inspect_model_cls(self) -> Any:
        name = f"{self.module_name}.{self.class_name}"
        theirs = _LazyRegisteredModel(self.module_name, self.class_name)
        late = architectures_that_miss_breaks()
        if late is None or self in map(ModelRegistry.models.get, late):
            method.rule_out_fork(TOO_LATE_FOR_BREAKS)
        if not method.forks and (self._get_cache_dir() / self._get_cache_filename()).exists():
            return theirs.inspect_model_cls()  # Nothing depends on what the import does.
        may_fork = is_known_platform() and not (process.cuda_is_initialised() or process.other_threads())
        findings = self._ask_a_child() if may_fork else None
        if findings is None:
            method.avoid_fork(f"there is no telling what importing {name} does")
            return theirs.inspect_model_cls()
        log.info("model_class_inspected", name=name, hazard=findings.hazard)
        if findings.hazard:  # The API server imports the class of a multimodal model, among others.
            method.avoid_fork(f"{name} {findings.hazard}")
        return findings.info

    def _ask_a_child(self) -> Inspection | None:
        reader, writer = multiprocessing.Pipe(duplex=False)
        process.end_openmp_threads()
        with reader, writer:
            try:
                pid = os.fork()
            except OSError:
                return None
            if pid == 0:
                try:
                    writer.send(self._examine())
                finally:
                    os._exit(0)
            try:
                writer.close()
                return reader.recv() if reader.poll(_CHILD_SECONDS) else None
            except EOFError:
                return None  # vLLM's own inspection reports a class that cannot be imported.
            finally:
                with contextlib.suppress(OSError):  # A program that ignores SIGCHLD has nothing to wait for.
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)

    def _examine(self) -> Inspection:
        silence = os.open(os.devnull, os.O_WRONLY)  # It would repeat whatever the parent has yet to flush.
        for descriptor in (1, 2):
            os.dup2(silence, descriptor)
        info = _ModelInfo.from_model_cls(self.load_model_cls())
        # Spawned processes and later starts look for it in vLLM's cache.
        source = Path(sys.modules[self.module_name].__file__ or "")
        self._save_modelinfo_to_cache(info, self._get_modelinfo_module_hash(source))
        if process.cuda_is_initialised():
            return Inspection(info, "initialises CUDA when it is imported")
        if process.other_threads():
            return Inspection(info, "starts a thread when it is imported")
        if self.class_name.startswith("Whisper"):
            return Inspection(info, "is known to hang in a forked worker")
        return Inspection(info, None)


def inspect_models_in_a_fork() -> None:
    """Entries that a plugin has registered as a class are inspected already, and stay as they are."""
    for architecture, entry in list(ModelRegistry.models.items()):
        if type(entry) is _LazyRegisteredModel:
            ModelRegistry.models[architecture] = ForkInspectedModel(entry.module_name, entry.class_name)
