"""What must hold for vLLM to use our loader, however the engine is started."""

import os

from modelstage.errors import ModelstageError, Reason
from modelstage.system.environment import tidy_environment
from modelstage_vllm.engine.names import LOAD_FORMAT, PLUGIN

WORKER_OPTIONS = ("timeout", "state_dir", "head_start_dir", "device_ring")
"""The options that the loader needs, which must reach vLLM's worker processes."""


def check_load_format(given: object) -> None:
    if given is not None and str(given).lower() not in (LOAD_FORMAT, "dummy"):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The load format is {given}, which cannot read a staged model: its shards are only headers.",
            "Leave the load format out.",
        )


def prepare_environment() -> None:
    tidy_environment()
    # Where an image sets this, vLLM loads only the plugins that it lists.
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and PLUGIN not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = with_our_plugin(allowed)


def with_our_plugin(allowed: str) -> str:
    """A value for VLLM_PLUGINS."""
    return ",".join(dict.fromkeys(filter(None, [*allowed.split(","), PLUGIN])))
