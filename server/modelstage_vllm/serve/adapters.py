"""The supervisor's part of --adapters: it refuses what cannot work, and sets vLLM up for the rest."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.model.adapter_fit import ADAPTER_CONFIG, ARGUMENTS, DEFAULT_MAX_RANK
from modelstage.options import Options
from modelstage.proof import Proof
from modelstage.staged import StagedModel
from modelstage.staging.destination import cache_directory, refuse_inside
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.location import Location
from modelstage.stores.retry import call_with_deadline
from modelstage.stores.sources import parse_source
from modelstage.system.environment import variable
from modelstage.system.files import make_private_folder, remove_abandoned, temporary_folder
from modelstage_vllm.adapters.settings import MIDDLEWARE, STORE_SECONDS, WORKER_EXTENSION, AdapterSettings
from modelstage_vllm.engine.adapter_checks import check_adapters
from modelstage_vllm.engine.companions import adapters_in_flags
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.serve.front_end import takes_middleware

_PREFIX = "server-"
_FIXED = "Name the adapters with --enable-lora --lora-modules NAME=URI instead."
_OTHER_SERVERS = (
    "data-parallel-external-lb",
    "data-parallel-multi-port-external-lb",
    "data-parallel-hybrid-lb",
    "data-parallel-rank",
    "data-parallel-start-rank",
)


@dataclass(frozen=True)
class AdapterSetup:
    """What vLLM is given besides its flags. The arguments must come before any other middleware."""

    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def check_adapter_flags(flags: Flags, options: Options) -> None:
    """At once, before the model is waited for."""
    if not options.adapters:
        return
    parse_source(options.adapters)
    if obstacle := _obstacle(flags):
        raise ModelstageError(Reason.BAD_SETTING, f"--adapters cannot work {obstacle[0]}.", obstacle[1])


def check_named_adapters(flags: Flags, staged: StagedModel) -> None:
    """Those of --lora-modules and --default-mm-loras, once they are staged."""
    check_adapters(adapters_in_flags(flags), staged, _max_rank(flags), _arguments(flags))


@contextlib.asynccontextmanager
async def adapters_on_demand(flags: Flags, main: Proof, options: Options) -> AsyncIterator[AdapterSetup]:
    """Turns LoRA on in the flags. What the server has staged is removed at the end."""
    if not options.adapters:
        yield AdapterSetup()
        return
    source, parent = parse_source(options.adapters).spellings()[0], cache_directory(options) / "adapters"
    settings = AdapterSettings(
        source=source,
        connection=connection_for(source, options, main.staged.manifest.connection),
        timeout=min(options.timeout, STORE_SECONDS),
        policy=main.policy.for_companion(),
        size=options.adapters_size,
        folder=str(parent),
        model=str(main.staged.path),
        max_rank=_max_rank(flags),
        arguments=_arguments(flags),
        worker_extension=flags.value("worker-extension-cls"),
    )
    await _check_source(settings)
    if not flags.has("enable-lora"):
        flags.replace("enable-lora", [])
    flags.replace("worker-extension-cls", [WORKER_EXTENSION])
    if flags.count("data-parallel-size") > 1:  # vLLM would start one for each replica.
        flags.replace("api-server-count", ["1"])
    with contextlib.ExitStack() as cleanup:
        with volume_errors(parent):
            make_private_folder(parent)
            remove_abandoned(parent, _PREFIX)
            # A folder of its own, since another server with this cache directory must not evict from it.
            folder = cleanup.enter_context(temporary_folder(parent, _PREFIX))
            environment = dataclasses.replace(settings, folder=str(folder)).hand_over()
        yield AdapterSetup([f"--middleware={MIDDLEWARE}"], environment)


def _obstacle(flags: Flags) -> tuple[str, str] | None:
    replicas = flags.count("data-parallel-size")
    backends = {flags.value(name) for name in ("distributed-executor-backend", "data-parallel-backend")}
    if flags.values("no-enable-lora") is not None:
        return "with --no-enable-lora", "Leave out one or the other."
    if not takes_middleware(flags):
        return "with vLLM's Rust or gRPC front end, which asks no plugin for adapters", _FIXED
    if flags.count("api-server-count") > 1:
        why = "with several API servers, since each would give the engine its own numbers for adapters"
        return why, "Leave --api-server-count out."
    if replicas > 1 and any(map(flags.has, _OTHER_SERVERS)):
        return "where data-parallel ranks have API servers of their own", _FIXED
    if (
        flags.one_of_several_nodes
        or flags.count("data-parallel-size-local", replicas) < replicas
        or backends & {"ray", "external_launcher"}
    ):
        why = "with workers that may be on other nodes, since each reads an adapter from its own disk"
        return why, _FIXED
    if (variable("VLLM_SKIP_MODEL_NAME_VALIDATION") or "").lower() in ("1", "true"):
        return "with VLLM_SKIP_MODEL_NAME_VALIDATION, which gives every name the base model", "Unset it."
    return None


async def _check_source(settings: AdapterSettings) -> None:
    """A wrong bucket or key fails the start. An outage does not, as the model may be in the node cache."""
    source = settings.source
    try:
        if folder := source.path:
            await call_with_deadline(lambda: _check_folder(folder, settings), source, settings.timeout)
        async with open_store(source, settings.connection, settings.timeout, Progress()) as store:
            page = await store.list_page(source.prefix)
    except ModelstageError as error:
        if not error.reason.transient:
            raise error.replace(f"For --adapters: {error.problem}") from None
        log.warning("adapters_unlisted", reason=error.reason.slug, message=error.message)
        return
    if any(item.key == source.prefix + ADAPTER_CONFIG for item in page.objects):
        fault = "is one adapter, but --adapters takes a folder of them"
        raise _bad_source(source, fault, "Name the folder that holds it.")
    if not (page.folders or page.token):
        log.warning("adapters_empty", message=f"There is no adapter in {source} yet.")


def _check_folder(folder: Path, settings: AdapterSettings) -> None:
    if not os.path.isdir(folder):
        raise _bad_source(settings.source, "is no folder", "Check the path, and mount it for the server.")
    refuse_inside(folder, Path(settings.folder))


def _bad_source(source: Location, fault: str, remedy: str) -> ModelstageError:
    return ModelstageError(Reason.BAD_SOURCE, f"{source} {fault}.", remedy, uri=str(source))


def _arguments(flags: Flags) -> dict[str, str | bool]:
    names = {name: name.replace("_", "-") for name in ARGUMENTS}
    return {name: flags.value(flag) or flags.has(flag) for name, flag in names.items()}


def _max_rank(flags: Flags) -> int:
    return flags.count("max-lora-rank", DEFAULT_MAX_RANK)
