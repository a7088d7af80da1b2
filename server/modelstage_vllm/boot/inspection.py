"""Learns what a model's class can do, and what importing it does, in a forked child that is thrown away.

vLLM starts a whole interpreter for the first, because importing some classes initialises CUDA. Its registry
still chooses the class, so plugins, drafts, --model-impl and --hf-overrides need no code here.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo

from modelstage.status.logs import log
from modelstage_vllm.boot import forks, process
from modelstage_vllm.boot.method import method

_CHILD_SECONDS = 120.0


class Inspection(NamedTuple):
    """What the child learnt."""

    info: Any
    hazard: str | None
    """Why a process that has imported the class should not fork."""


class ForkInspectedModel(_LazyRegisteredModel):  # type: ignore[misc]
    """An entry of vLLM's registry. Like vLLM's own, it is inspected without an import in this process."""

    def inspect_model_cls(self) -> Any:
        name = f"{self.module_name}.{self.class_name}"
        theirs = _LazyRegisteredModel(self.module_name, self.class_name)
        late = forks.architectures_that_miss_breaks()
        if late is None or self in map(ModelRegistry.models.get, late):
            method.rule_out_fork(forks.TOO_LATE_FOR_BREAKS)
        if not method.forks and (self._get_cache_dir() / self._get_cache_filename()).exists():
            return theirs.inspect_model_cls()  # Nothing depends on what the import does.
        may_fork = forks.is_known_platform() and not (
            process.cuda_is_initialised() or process.other_threads()
        )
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
