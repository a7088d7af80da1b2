"""How large a window a pod can afford."""

import shutil
from pathlib import Path

from modelstage.pieces.window import Window
from modelstage.system.resources import machine_available, memory_headroom
from modelstage.system.sizes import GIB, MIB

_OWN_NEEDS = 96 * MIB  # Bodies in flight, and room for the allocator.
_VOLUME_SLACK = 16 * MIB  # Progress records may share the volume, and passing its limit evicts the pod.
_LARGEST_FOR_RANKS = 8 * GIB  # Well over half a second at 100 Gbit/s.
LOW_MEMORY = 32 * MIB
"""With less headroom than this, pieces are given back."""


def size_for_head_start(folder: Path, asked: int | None, *, reserved: int | None) -> int:
    """What was asked for, or by default what is comfortable, but never what is not there.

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


def size_for_ranks(window: Window, asked: int | None) -> int:
    """What they write counts against vLLM's cgroup, which also has to hold their own buffers."""
    memory, volume = memory_headroom() + window.held_bytes(), window.volume_room()
    volume -= min(_VOLUME_SLACK, volume // 8)
    if asked:
        return min(asked, volume, memory // 2)
    return min(_LARGEST_FOR_RANKS, volume, memory_headroom() // 4)
