"""`modelstage serve`: checks what it can at once, and has vLLM begin its imports before anything else."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from modelstage.commands.lifecycle import exit_now, run_command
from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.options import Options
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import SERVER, Stages, lock_path
from modelstage.system import files
from modelstage.system.environment import variable
from modelstage_vllm import compat
from modelstage_vllm.boot.handover import PLAIN
from modelstage_vllm.boot.method import VARIABLE
from modelstage_vllm.engine.flags import Flags, local_stages
from modelstage_vllm.engine.setup import check_load_format, lengthen_timeouts, prepare_environment
from modelstage_vllm.serve.front_end import settle_front_end, uses_rust
from modelstage_vllm.serve.supervisor import VllmProcess, forget_earlier_run

_PREFIX = "modelstage-serve-"
_MEMORY = Path("/dev/shm")
_LOCK_PAUSES = (0.001, 0.01, 0.1)  # A reader holds the lock for a moment, to see whether it is free.


def serve(arguments: list[str], options: Options) -> NoReturn:
    arguments = _with_model_first(arguments)
    if not arguments[0].strip() or arguments[0].startswith("-"):
        raise ModelstageError(
            Reason.BAD_SETTING,
            "serve needs the model before any of vLLM's flags, or as --model.",
            "For example: modelstage serve s3://bucket/model --port 8000",
        )
    flags = Flags(arguments[1:])
    settle_front_end(flags)
    check_load_format(flags.value("load-format"))
    if variable(VARIABLE) not in (None, "fork", "spawn"):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"{VARIABLE} is {variable(VARIABLE)!r}.",
            "Set it to fork or spawn, or unset it.",
        )
    stages = _local_stages(flags)
    compat.require(*compat.TESTED)
    prepare_environment()
    compat.check(*(["adapters"] if options.adapters else []))
    compat.warn_if_untested()
    boot = options.boot if compat.is_tested() else PLAIN
    _lengthen_timeouts(flags)
    with state_directory(options.state_dir) as state_dir:
        options = dataclasses.replace(options, state_dir=state_dir)
        progress = Progress(state_dir, SERVER)
        forget_earlier_run(progress)
        if stages and flags.value("load-format") != "dummy":
            progress.has_stages(stages)
        else:
            progress.decline_head_start()
        progress.enter("starting")
        with _showing_life(progress), VllmProcess(boot, options) as child:
            # Late, because the S3 client takes half a second to import.
            from modelstage_vllm.serve.start import start_server

            work = start_server(arguments[0], flags, child, options, progress)
            code = run_command(work, options, progress, clean_exit=True)
    exit_now(code)


def _with_model_first(arguments: list[str]) -> list[str]:
    """vLLM also takes it as --model, and from --config."""
    models, rest = [], []
    left = iter(arguments)
    for argument in left:
        flag, equals, value = argument.partition("=")
        if flag == "--model":
            models.append(value if equals else next(left, ""))
        else:
            rest.append(argument)
    if rest and not rest[0].startswith("-"):
        models.append(rest.pop(0))
    if len(set(models)) > 1:
        raise ModelstageError(
            Reason.BAD_SETTING, f"serve got several models: {abbreviate(models)}.", "Give one."
        )
    return [models[0] if models else Flags(rest).value("model") or "", *rest]


def _lengthen_timeouts(flags: Flags) -> None:
    def setting(name: str) -> int | None:
        flag = name.replace("_", "-")
        return flags.count(flag) if flags.has(flag) else None

    separate = uses_rust() or flags.count("api-server-count") > 1
    for name, seconds in lengthen_timeouts(setting, separate_front_end=separate).items():
        flags.replace(name.replace("_", "-"), [str(seconds)])


def _local_stages(flags: Flags) -> Stages | None:
    """None where it cannot be known which of them run on this node."""
    size = flags.count("pipeline-parallel-size")
    local = local_stages(flags) if size > 1 else range(1)
    return Stages(max(1, size), tuple(local), variable("VLLM_PP_LAYER_PARTITION")) if local else None


@contextlib.contextmanager
def state_directory(wanted: Path | None) -> Iterator[Path | None]:
    """The pod's if there is one, else the supervisor's own."""
    files.remove_abandoned(_MEMORY, _PREFIX)  # Those of supervisors that were killed.
    if wanted:
        with contextlib.suppress(OSError):
            files.make_folder(wanted, files.PRIVATE_FOLDER)
        if wanted.is_dir() and files.is_writable(wanted):
            yield wanted
            return
        log.warning("state_dir_unwritable", state_dir=wanted)
    for parent in (_MEMORY, None):  # Memory first, as the root may be read-only.
        with contextlib.ExitStack() as cleanup:
            try:
                folder = cleanup.enter_context(files.temporary_folder(parent, _PREFIX))
            except OSError:
                continue
            files.remove_abandoned(folder.parent, _PREFIX)
            yield folder
            return
    yield None


@contextlib.contextmanager
def _showing_life(progress: Progress) -> Iterator[None]:
    """Holds a lock, by which a sidecar can tell that the server has ended even if it was killed."""
    with contextlib.ExitStack() as held:
        for pause in _LOCK_PAUSES if progress.state_dir else ():
            assert progress.state_dir
            with contextlib.suppress(OSError):
                files.make_folder(lock := lock_path(progress.state_dir, progress.name), files.PRIVATE_FOLDER)
                if held.enter_context(files.try_lock(lock)):
                    progress.holds_its_lock()
                    break
                time.sleep(pause)
        yield
