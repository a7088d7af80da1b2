"""Lengthens the waits in which others would give up on a rank that is still loading.

The loader's own deadlines end a load that has stalled. One that is only slow must be left to finish.
"""

import os
from collections.abc import Callable
from typing import Any

from modelstage.system.environment import variable

# A week. ZeroMQ counts the wait in milliseconds, in 32 bits.
_LONG_SECONDS = 7 * 24 * 3600
_READY_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
_BROADCAST_TIMEOUT = "RUNAI_STREAMER_DIST_TIMEOUT"


def lengthen_timeouts(setting: Callable[[str], Any], *, separate_front_end: bool = False) -> dict[str, int]:
    """Set the variables, and return the engine arguments to add. `setting` gives one of the user's by name.

    Each is set only where it can expire, since vLLM keys its compile cache by some, and others also bound
    a collective that hangs while serving.
    """
    replicated = (setting("data_parallel_size") or 1) > 1
    split = any((setting(f"{kind}_parallel_size") or 1) > 1 for kind in ("tensor", "pipeline"))
    names = []
    if replicated or separate_front_end:
        _lengthen(_READY_TIMEOUT)
    if replicated or split:
        _lengthen(_BROADCAST_TIMEOUT)
        # Ranks wait for each other on gloo when they have loaded. Fault tolerance finds a dead one by this.
        if not setting("enable_fault_tolerance"):
            names.append("cpu_distributed_timeout_seconds")
    if replicated and any(map(setting, ("speculative_config", "spec_model", "spec_method"))):
        # They do not after a draft, so one replica may go on to a collective on the GPUs.
        names.append("distributed_timeout_seconds")
    return {name: _LONG_SECONDS for name in names if setting(name) is None}


def _lengthen(name: str) -> None:
    if not variable(name):
        os.environ[name] = str(_LONG_SECONDS)
