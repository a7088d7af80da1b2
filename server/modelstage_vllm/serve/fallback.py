"""Whether a start that failed is worth a second try, without the fast boot."""

import signal
from collections.abc import Mapping

from modelstage.status.control import boot_is_blamed_on
from modelstage.status.records import Record
from modelstage_vllm.boot.handover import USAGE_ERROR
from modelstage_vllm.serve.supervisor import VllmExit

_KILLED = 128 + signal.SIGKILL


def may_try_again(ending: VllmExit, *, headless: bool) -> bool:
    """Not for a named failure or a mistyped flag. A headless node ends with 0 when its workers die."""
    failed = bool(ending.code) or headless
    return failed and not (ending.served or ending.error or ending.code == USAGE_ERROR)


def fast_boot_to_blame(ending: VllmExit, records: Mapping[str, Record], *, in_group: bool) -> str | None:
    """Why the fast boot may be the cause. None if vLLM would have failed just so without it."""
    if boot_is_blamed_on("fork", records):
        return "a fork would not have been safe"
    if boot_is_blamed_on("settings", records) or ending.code == _KILLED:
        return None
    if in_group and any("model" in record.boot_steps for record in records.values()):
        return None  # Its ranks have met those of the other nodes, which would not wait for it again.
    if not any("configure" in record.boot_steps for record in records.values()):
        return f"vLLM exited with code {ending.code} before it read its flags"
    if any(record.boot_method == "fork" for record in records.values()):
        return f"vLLM exited with code {ending.code} after it had forked"
    return None
