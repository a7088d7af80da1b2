"""Whether a start that failed is worth a second try, without the fast boot."""

import signal

from modelstage_vllm import compat
from modelstage_vllm.boot.handover import USAGE_ERROR
from modelstage_vllm.engine.channel import Event
from modelstage_vllm.serve.supervisor import VllmExit

_KILLED = 128 + signal.SIGKILL


def may_try_again(ending: VllmExit, *, headless: bool) -> bool:
    """Not for a named failure or a mistyped flag. A headless node ends with 0 when its workers die."""
    failed = bool(ending.code) or headless
    return failed and not (ending.served or ending.error or ending.code == USAGE_ERROR)


def fast_boot_to_blame(ending: VllmExit, *, in_group: bool) -> str | None:
    """Why the fast boot may be the cause. None if vLLM would have failed just so without it."""
    if not compat.is_tested():  # It had no fast boot.
        return None
    if Event.FORK_UNSAFE in ending.events:
        return "a fork would not have been safe"
    if Event.SETTINGS_AT_FAULT in ending.events or ending.code == _KILLED:
        return None
    if in_group and Event.RANKS_MET in ending.events:
        return None  # Its ranks have met those of the other nodes, which would not wait for it again.
    if Event.READING_FLAGS not in ending.events:
        return f"vLLM exited with code {ending.code} before it read its flags"
    if Event.FORKED in ending.events:
        return f"vLLM exited with code {ending.code} after it had forked"
    return None
