"""What must hold for vLLM to use our loader, however the engine is started."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.system.environment import tidy_environment, variable
from modelstage_vllm.engine.names import LOAD_FORMAT, PLUGIN

# A week. ZeroMQ counts the wait in milliseconds, in 32 bits.
_LONG_SECONDS = 7 * 24 * 3600
_READY_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
_LOADER_OPTIONS = (
    "timeout",
    "state_dir",
    "head_start",
    "head_start_dir",
    "node_cache",
    "node_cache_size",
    "device_ring",
    "verify",
)
_POLICY_KEY = "policy"
_PIN_KEY = "pin"
_RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def server_policy(options: Options) -> Policy:
    """For a process that reads a manifest which somebody else has written."""
    # Late, because every vLLM process imports this module.
    from modelstage.stores.factory import connection_for
    from modelstage.stores.location import Location

    if not (policy := Policy.of(options)).authenticates:
        return policy
    return dataclasses.replace(policy, store=connection_for(Location("s3", "", ""), options))


def loader_options(
    given: Mapping[str, Any], policy: Policy, revision: str, local_ranks: int
) -> dict[str, str]:
    """What goes under our key in `model_loader_extra_config`: the one route to vLLM's workers.

    The first load must have `revision`, which is staged. Only the policy's own pin binds a reload.
    """
    values = {name: str(given[name]) for name in _LOADER_OPTIONS if given.get(name) is not None}
    if policy.demands:  # With the keys themselves, since another node may lack their files.
        values[_POLICY_KEY] = msgspec.json.encode(policy).decode()
    return values | {
        "expect_revision": revision,
        _PIN_KEY: policy.revision or "",
        "local_ranks": str(local_ranks),
    }


def read_loader_options(values: Mapping[str, Any]) -> tuple[Options, Policy, int]:
    """The reverse. Under plain `vllm serve`, all come from the variables."""
    given = dict(values)
    local_ranks, passed = int(given.pop("local_ranks", 1)), given.pop(_POLICY_KEY, None)
    pin, options = given.pop(_PIN_KEY, None), Options.read(given)
    policy = msgspec.json.decode(passed, type=Policy) if passed else server_policy(options)
    return options, policy if pin is None else policy.pinned_to(pin or None), local_ranks


def uses_our_loader(load_format: object) -> bool:
    return load_format is None or str(load_format).lower() == LOAD_FORMAT


def check_load_format(given: object) -> None:
    if not uses_our_loader(given) and str(given).lower() != "dummy":
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The load format is {given}, which cannot read a staged model: its shards are only headers.",
            "Leave the load format out.",
        )


def check_keeps_demands(
    setting: Callable[[str], object], speculative: Mapping[str, object], policy: Policy
) -> None:
    """Refuses those of vLLM's settings that would have it load something else than what is verified."""
    for name, value in (
        ("load_format", None if uses_our_loader(setting("load_format")) else setting("load_format")),
        ("hf_config_path", setting("hf_config_path")),
        ("draft_load_config", speculative.get("draft_load_config")),
        (_RUNTIME_LORA, (variable(_RUNTIME_LORA) or "").lower() in ("1", "true")),
    ):
        if policy.demands and value:
            raise ModelstageError(
                Reason.BAD_SETTING,
                f"A verified model is demanded, but with {name} {value}, vLLM could load something else.",
                "Leave that setting out.",
            )


def prepare_environment() -> None:
    tidy_environment()
    # Where an image sets this, vLLM loads only the plugins that it lists.
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        os.environ["VLLM_PLUGINS"] = with_our_plugin(allowed)


def expected_local_ranks(setting: Callable[[str], int | None]) -> int:
    """How many ranks share this pod, by vLLM's settings. Ranks that have met count themselves instead."""
    replica = (setting("tensor_parallel_size") or 1) * (setting("pipeline_parallel_size") or 1)
    replicas = setting("data_parallel_size") or 1
    here = replica * (setting("data_parallel_size_local") or replicas)
    return max(1, min(here, replica * replicas // (setting("nnodes") or 1)))


def with_our_plugin(allowed: str) -> str:
    """A value for VLLM_PLUGINS."""
    return ",".join(dict.fromkeys(filter(None, [*allowed.split(","), PLUGIN])))


def lengthen_timeouts(setting: Callable[[str], Any], *, separate_front_end: bool = False) -> dict[str, int]:
    """Lengthens the waits for a loading rank, and returns the arguments to add. `setting` gives the user's.

    A rank that is only slow must be left to finish, and the loader's own deadlines end one that has stalled.
    Each is set only where it can expire, since vLLM keys its compile cache by some, and others also bound
    a collective that hangs while serving.
    """
    replicated = (setting("data_parallel_size") or 1) > 1
    split = any((setting(f"{kind}_parallel_size") or 1) > 1 for kind in ("tensor", "pipeline"))
    names = []
    if (replicated or separate_front_end) and not variable(_READY_TIMEOUT):
        os.environ[_READY_TIMEOUT] = str(_LONG_SECONDS)
    # Ranks wait for each other on gloo when they have loaded. Fault tolerance finds a dead one by this.
    if (replicated or split) and not setting("enable_fault_tolerance"):
        names.append("cpu_distributed_timeout_seconds")
    if replicated and any(map(setting, ("speculative_config", "spec_model", "spec_method"))):
        # They do not after a draft, so one replica may go on to a collective on the GPUs.
        names.append("distributed_timeout_seconds")
    return {name: _LONG_SECONDS for name in names if setting(name) is None}
