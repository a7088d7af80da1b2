"""How much head start a pod can afford."""

import shutil
from pathlib import Path

from modelstage.system.resources import machine_available, memory_headroom
from modelstage.system.sizes import MIB

_OWN_NEEDS = 96 * MIB  # Bodies in flight, and room for the allocator.
_VOLUME_SLACK = 16 * MIB  # Progress records may share the volume, and passing its limit evicts the pod.
LOW_MEMORY = 32 * MIB
"""With less headroom than this, pieces are given back."""


def buffer_size(folder: Path, asked: int | None, *, reserved: int | None) -> int:
    """The buffer's size: what was asked for, or by default what is comfortable, but never what is not there.

    `reserved` is what vLLM will take from the writer's cgroup. None means that it has its own.
    """
    memory = memory_headroom() - _OWN_NEEDS - (reserved or 0)
    volume = shutil.disk_usage(folder).free - _VOLUME_SLACK
    if asked is not None:
        return max(0, min(asked, memory, volume))
    if reserved is not None:
        memory, volume = memory // 2, volume // 2  # vLLM's own use of both is an estimate.
    # Where no limit is set, the headroom is the node's, which other pods count on too.
    return max(0, min(memory * 9 // 10, volume, machine_available() // 2))
