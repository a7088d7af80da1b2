"""vLLM's first process: `python -m modelstage_vllm.boot.entry auto|fork|spawn|plain DESCRIPTOR`.

It imports vLLM while the supervisor prepares the model, and then runs vLLM's own command line. Each process
that vLLM spawns imports this module before anything else, under the name __mp_main__.
"""

import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import sys

from modelstage_vllm.boot import handover, steps
from modelstage_vllm.boot.method import VARIABLE, method
from modelstage_vllm.engine.channel import Event, tell

_CLI = "vllm.entrypoints.cli.main"
# By the start of the process's name. Each is what that process would go on to import in any case.
IMPORTS = {
    "MainProcess": (_CLI, "vllm.entrypoints.cli.serve", "vllm.v1.engine.async_llm", "vllm.v1.engine.core"),
    "ApiServer": ("vllm.entrypoints.cli.serve", "vllm.v1.engine.async_llm"),
    steps.ENGINE_PROCESS: ("vllm.v1.engine.core", "vllm.model_executor.model_loader"),
    steps.WORKER_PROCESS: ("vllm.v1.executor.multiproc_executor", "vllm.model_executor.model_loader"),
}
_PR_SET_PDEATHSIG = 1


def main(boot: str, descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))  # It must not outlive `serve` on a GPU.
    if boot == handover.PLAIN:
        arguments, variables = handover.receive(descriptor)
        environment = os.environ | variables | {VARIABLE: "spawn"}
        os.execve(sys.executable, [sys.executable, "-P", "-m", _CLI, "serve", *arguments], environment)

    steps.begin("import")
    steps.listen_for_errors()
    method.ask_for(boot)
    import_vllm()
    steps.begin("wait")
    arguments, variables = handover.receive(descriptor)
    os.environ.update(variables)
    sys.argv = ["vllm", "serve", *arguments]
    steps.begin("plugins")
    try:
        importlib.import_module("modelstage_vllm.plugin")
    except ImportError:  # vLLM would go on without it, and fail later for an unknown load format.
        tell(Event.SETTINGS_AT_FAULT)
        raise
    if boot == "spawn" and method.asked == "spawn":
        method.choose("spawn", method.asked_by)
    else:
        _prepare_forks(arguments)
    steps.begin("configure")
    try:
        importlib.import_module(_CLI).main()
    except SystemExit as error:
        if complaint := steps.complaint_of(error):
            steps.note_error(complaint)
        raise


def import_vllm() -> None:
    """Nearly all that an import makes stays for good, so looking through it for garbage is wasted.

    Frozen, it is left alone afterwards too, and so its pages stay shared with the forked processes.
    """
    name = multiprocessing.current_process().name
    gc.disable()
    for process, modules in IMPORTS.items():
        for module in modules if name.lower().startswith(process.lower()) else ():
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _prepare_forks(arguments: list[str]) -> None:
    from vllm.plugins import load_general_plugins

    from modelstage_vllm.boot import forks
    from modelstage_vllm.engine.flags import Flags

    flags = Flags(arguments[1:])
    load_general_plugins()  # First: they may add models, start threads or initialise CUDA.
    if method.asked == "spawn":
        method.choose("spawn", method.asked_by)
    elif why := forks.forbids_fork() or (method.asked == "auto" and forks.discourages_fork(flags)):
        method.choose("spawn", why)
    else:
        method.choose("fork", "nothing speaks against it" if method.asked == "auto" else method.asked_by)
    forks.inspect_models_in_a_fork()
    forks.watch_forks(flags.value("uds") or str(flags.port))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
elif __name__ == "__mp_main__":
    steps.begin_in_child("spawn")
    import_vllm()
