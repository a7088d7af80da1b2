"""One start of the server: prepare the model while vLLM imports, hand it over, and perhaps try again."""

import asyncio
import contextlib
from collections.abc import Coroutine
from functools import partial
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.proof import Proof
from modelstage.status.logs import log
from modelstage.status.monitor import monitored, report_start
from modelstage.status.progress import Progress
from modelstage.status.records import NO_CHECK, SERVER, Verified
from modelstage.status.summary import summarise
from modelstage.streaming.early import EarlyReader
from modelstage.streaming.plan import tuning_for
from modelstage.streaming.tuning import STOCK_CLIENTS, WINDOW
from modelstage.system.sizes import GIB
from modelstage.system.tasks import cancel, gather_or_cancel, in_thread
from modelstage_vllm.boot.handover import PLAIN, Handover
from modelstage_vllm.engine import prepare
from modelstage_vllm.engine.companions import stage_companions_in_flags
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.engine.header_cache import open_cached
from modelstage_vllm.engine.model_checks import check_prompts, check_ranks, default_name
from modelstage_vllm.engine.names import EXTRA_CONFIG_FLAG, EXTRA_CONFIG_KEY, LOAD_FORMAT, MIDDLEWARE
from modelstage_vllm.engine.setup import check_keeps_demands, loader_options, uses_our_loader
from modelstage_vllm.serve import supervisor
from modelstage_vllm.serve.adapters import adapters_on_demand, check_adapter_flags, check_named_adapters
from modelstage_vllm.serve.front_end import Drain, follow_leader, takes_middleware, url_of, watch_port
from modelstage_vllm.serve.supervisor import VllmExit, VllmProcess
from modelstage_vllm.warm_cache.cache import WarmCache

# What vLLM's own processes take before the weights, which head start must leave them.
_SERVER_MEMORY = 2 * GIB
_RANK_MEMORY = 3 * GIB
# The variable to which the stock loader exports each, and the least value that it takes.
_STOCK_SETTINGS = {"memory_limit": (WINDOW, -1), "concurrency": (STOCK_CLIENTS, 1)}


async def start_server(
    model: str, flags: Flags, child: VllmProcess, options: Options, progress: Progress
) -> int:
    """The exit code, once vLLM has ended."""
    async with monitored(progress, options.listen), contextlib.AsyncExitStack() as background:
        check_adapter_flags(flags, options)
        drain = await background.enter_async_context(Drain(flags, options.grace_period, progress))

        def start(work: Coroutine[Any, Any, None]) -> None:
            background.push_async_callback(cancel, asyncio.create_task(work))

        def on_serving() -> None:
            report_start(summarise(progress.all_records()), name=name, url=url_of(flags))
            reader.stop()
            start(warm.publish())

        async def run(child: VllmProcess) -> VllmExit:
            arguments = _arguments(proof, flags, options, adapters.arguments) + drain.arguments
            child.hand_over(Handover(arguments, warm.environment | drain.environment | adapters.environment))
            if flags.headless:
                start(follow_leader(flags, child.channel))
            elif not takes_middleware(flags):
                start(watch_port(flags, child.channel))
            return await supervisor.supervise(child, options, progress, on_serving, drain.run)

        async def download() -> None:
            await stage_companions_in_flags(
                flags, lambda name, kind: prepare.prepare_companion(name, kind, proof, options, progress)
            )
            await in_thread(lambda: check_named_adapters(flags, staged))
            await in_thread(lambda: check_prompts(staged, partial(_setting, flags)))
            await warm.restore()  # After the companions, whose paths are in its key.
            progress.enter("booting")
            # Last, since vLLM waits for the others, and this would take most of the link from them.
            if progress.snapshot().wants_head_start:
                start(reader.run())

        proof = await _prepare(model, flags, options, progress)
        staged = proof.staged
        progress.serves_as(name := flags.value("served-model-name") or default_name(staged))
        adapters = await background.enter_async_context(adapters_on_demand(flags, proof, options))
        warm = WarmCache(staged, flags, options, progress)
        reader = _early_reader(proof, flags, options, progress)
        # The headers are parsed here, once for all ranks.
        await gather_or_cancel([in_thread(lambda: open_cached(staged.path, options.state_dir)), download()])

        ending = await run(child)
        cause = ending.cause
        if supervisor.may_try_again(ending, headless=flags.headless):
            why = supervisor.fast_boot_to_blame(ending, in_group=flags.one_of_several_nodes)
            if why:
                progress.boot_fell_back()
                log.warning("boot_fallback", why=why, message="vLLM starts once more, without the fast boot.")
            if warm.discard() or why:
                supervisor.forget_earlier_run(progress, keep=SERVER)
                progress.booted_by("spawn")
                with VllmProcess(PLAIN, options) as plain:
                    ending = await run(plain)
                # It may have failed before our plugin could listen, most likely as the first did.
                cause = ending.cause or (None if ending.served else cause)
        return supervisor.exit_code(ending, cause, options, progress, only_help=flags.has("help"))


async def _prepare(model: str, flags: Flags, options: Options, progress: Progress) -> Proof:
    proof = await prepare.prepare_model(model, options, progress)
    progress.enter("checking")
    if prepare.was_fetched(model, proof.staged):
        proof = await prepare.confirm_source(proof, options, progress)
    staged, speculative = proof.staged, flags.members("speculative-config")
    check_keeps_demands(partial(_setting, flags), speculative, proof.policy)
    if not uses_our_loader(flags.value("load-format")):  # The weights are made up, and have no digest.
        size = sum(staged.manifest.shards[path].size for path in staged.main_shards)
        progress.verified_weights(
            staged.manifest.source, Verified(staged.revision, bytes_by_check={NO_CHECK: size})
        )
    check_ranks(
        staged, stages=flags.count("pipeline-parallel-size"), ranks=flags.count("tensor-parallel-size")
    )
    return proof


def _setting(flags: Flags, name: str) -> str | None:
    """An engine argument, by its name in Python. A flag without a value is "true"."""
    flag = name.replace("_", "-")
    return flags.value(flag) or ("true" if flags.has(flag) else None)


def _early_reader(proof: Proof, flags: Flags, options: Options, progress: Progress) -> EarlyReader:
    """It refuses settings for the stream that cannot work, which spares a boot."""
    extra, ranks, variables = flags.members(EXTRA_CONFIG_FLAG), flags.local_ranks, {}
    for key, (name, least) in _STOCK_SETTINGS.items():
        if key in extra:
            if type(extra[key]) is not int or extra[key] < least:
                raise ModelstageError(
                    Reason.BAD_SETTING,
                    f"{key} in --{EXTRA_CONFIG_FLAG} is {extra[key]!r}.",
                    f"Set it to a whole number from {least} up.",
                )
            variables[name] = str(extra[key])
    tuning = tuning_for(proof.staged.manifest, options, ranks, variables)
    reserved = _SERVER_MEMORY + ranks * _RANK_MEMORY + tuning.memory
    return EarlyReader(proof, options, progress, ranks=ranks, reserved=reserved, variables=variables)


def _arguments(proof: Proof, flags: Flags, options: Options, for_adapters: list[str]) -> list[str]:
    staged = proof.staged
    if uses_our_loader(flags.value("load-format")):
        for_loader = loader_options(vars(options), proof.policy, staged.revision, flags.local_ranks)
        flags.replace_member(EXTRA_CONFIG_FLAG, EXTRA_CONFIG_KEY, for_loader)
    ours = {"load-format": LOAD_FORMAT, "served-model-name": staged.manifest.name}
    defaults = [f"--{name}={value}" for name, value in ours.items() if flags.values(name) is None]
    middleware = [f"--middleware={MIDDLEWARE}"] if takes_middleware(flags) else []
    return [str(staged.path), *defaults, *for_adapters, *middleware, *flags.arguments]
