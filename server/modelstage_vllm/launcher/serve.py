"""`modelstage serve`, from the arguments to the exit code."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Coroutine
from typing import Any, NoReturn

from modelstage.errors import ModelstageError, Reason
from modelstage.head_start.prefetch import give_head_start
from modelstage.host import memory_headroom, usable_cores
from modelstage.lifecycle import exit_now, run_command, until_signalled
from modelstage.logs import log, report_failure
from modelstage.monitor import monitored
from modelstage.options import Options, variable_of
from modelstage.progress import Progress
from modelstage.records import SERVER
from modelstage.s3.uri import is_uri
from modelstage.sizes import GIB
from modelstage.staged import StagedModel
from modelstage.status import summarise
from modelstage.tasks import cancel, in_thread
from modelstage_vllm import compat
from modelstage_vllm.engine_setup import WORKER_OPTIONS, check_load_format, prepare_environment
from modelstage_vllm.fit import check_ranks
from modelstage_vllm.launcher.companions import stage_companions
from modelstage_vllm.launcher.flags import Flags
from modelstage_vllm.launcher.headless import follow_leader
from modelstage_vllm.launcher.refresh import refreshed
from modelstage_vllm.launcher.state import forget_earlier_run, state_directory
from modelstage_vllm.launcher.supervisor import Ending, supervise
from modelstage_vllm.names import LOAD_FORMAT, MIDDLEWARE
from modelstage_vllm.prepare import prepare_companion, prepare_model
from modelstage_vllm.streaming.tuning import Host, check_ring, tune
from modelstage_vllm.warm.cache import WarmCache

# What vLLM's own processes take before the weights, which head start must leave them.
_SERVER_MEMORY = 2 * GIB
_RANK_MEMORY = 3 * GIB


def serve(arguments: list[str], options: Options) -> NoReturn:
    if not arguments or not arguments[0].strip() or arguments[0].startswith("-"):
        raise ModelstageError(
            Reason.BAD_SETTING,
            "serve needs the model before any of vLLM's flags.",
            "For example: modelstage serve s3://bucket/model --port 8000",
        )
    flags = Flags(arguments[1:])
    check_load_format(flags.value("load-format"))
    compat.require(*compat.SUPPORTED)
    for problem in compat.untested():
        log.warning("untested_version", message=problem)
    prepare_environment()
    with state_directory(options.state_dir) as state_dir:
        options = dataclasses.replace(options, state_dir=state_dir)
        progress = Progress(state_dir, SERVER)
        forget_earlier_run(progress)
        progress.record.wants_head_start = _suits_head_start(flags)
        progress.enter("starting")
        work = until_signalled(_serve(arguments[0], flags, options, progress), clean_exit=True)
        code = run_command(work, options, progress)
    exit_now(code)


async def _serve(model: str, flags: Flags, options: Options, progress: Progress) -> int:
    async with monitored(progress, options.listen), contextlib.AsyncExitStack() as background:
        staged = await _prepare(model, flags, options, progress)
        progress.enter("booting")
        warm = WarmCache(staged, flags, options, progress)
        await warm.restore()

        def start(work: Coroutine[Any, Any, None]) -> None:
            background.push_async_callback(cancel, asyncio.create_task(work))

        async def run() -> Ending:
            arguments, environment = _command(staged, flags), _environment(staged, options) | warm.environment
            return await supervise(arguments, environment, options, progress, lambda: start(warm.publish()))

        if progress.record.wants_head_start:
            reserved = _SERVER_MEMORY + flags.local_ranks * _RANK_MEMORY
            start(give_head_start(staged, options, progress, reserved=reserved))
        if flags.headless:
            start(follow_leader(flags, progress))
        ending = await run()
        if ending.code and not ending.served and not ending.error and warm.discard():
            forget_earlier_run(progress, keep=SERVER)
            ending = await run()
        return _exit_code(ending, options, progress, headless=flags.headless)


async def _prepare(model: str, flags: Flags, options: Options, progress: Progress) -> StagedModel:
    staged = await prepare_model(model, options, progress)
    if not is_uri(model):
        progress.enter("booting")  # The fetcher's phases are over; what follows is the server's own start.
        staged = await refreshed(staged, options, progress, nodes=flags.count("nnodes"))
    progress.staged(staged.manifest)
    check_ranks(
        staged, stages=flags.count("pipeline-parallel-size"), ranks=flags.count("tensor-parallel-size")
    )
    await in_thread(lambda: _check_memory(staged, flags))
    connection = staged.manifest.connection
    await stage_companions(
        flags, lambda name, kind: prepare_companion(name, kind, connection, options, progress)
    )
    return staged


def _check_memory(staged: StagedModel, flags: Flags) -> None:
    """The loader decides with what is free then. This spares a boot where the answer is already no."""
    sizes = [tensor.size for path in staged.main_shards for tensor in staged.reads([path])[0].tensors]
    limit = flags.member("model-loader-extra-config", "memory_limit")
    if str(limit).isdecimal():
        check_ring(int(limit), max(sizes))
    else:
        # One rank, since there is no telling yet which of them will share this container.
        host = Host(cores=usable_cores(), memory=memory_headroom(), ranks=1)
        tune(host, latency=0, largest=max(sizes), total=sum(sizes))


def _suits_head_start(flags: Flags) -> bool:
    """Not where the buffer would go unread, or would hold the layers of another node."""
    stages_elsewhere = flags.count("pipeline-parallel-size") > 1 and (
        flags.count("nnodes") > 1 or flags.value("distributed-executor-backend") == "ray"
    )
    unread = flags.member("model-loader-extra-config", "distributed") or flags.value("load-format") == "dummy"
    return not (stages_elsewhere or unread)


def _command(staged: StagedModel, flags: Flags) -> list[str]:
    ours = {"load-format": LOAD_FORMAT, "served-model-name": staged.manifest.name}
    defaults = [f"--{name}={value}" for name, value in ours.items() if flags.values(name) is None]
    return [str(staged.path), *defaults, f"--middleware={MIDDLEWARE}", *flags.arguments]


def _environment(staged: StagedModel, options: Options) -> dict[str, str]:
    for_workers = {name: getattr(options, name) for name in WORKER_OPTIONS} | {
        "expect_revision": staged.revision
    }
    return os.environ | {variable_of(name): "" if v is None else str(v) for name, v in for_workers.items()}


def _exit_code(ending: Ending, options: Options, progress: Progress, *, headless: bool) -> int:
    if ending.error:  # Whoever found it has counted it.
        return report_failure(ending.error, options.termination_log)
    # When an engine or a worker dies, vLLM shuts down in good order, with 0. Nobody asked it to.
    code = ending.code or int(ending.served or headless)
    if code:
        hint = " Something killed it, most often for lack of memory." if ending.code == 137 else ""
        error = ModelstageError(
            Reason.VLLM_FAILED,
            f"vLLM exited with code {ending.code} while {summarise(progress.everyone()).phase}.{hint}",
            "Its own log, above, has the cause.",
        )
        progress.failed(error)
        report_failure(error, options.termination_log)
    return code
