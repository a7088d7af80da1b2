"""A node without an API server, which learns from the leader's port when its group begins and ends."""

import asyncio

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.engine.channel import Channel, Event
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.serve.front_end import connection_error

_TICK = 1.0
_REFUSALS = 5


async def follow_leader(flags: Flags, channel: Channel) -> None:
    """It serves once our ranks have loaded and the leader's port is open. It fails once it has closed."""
    host, port = _leader(flags)
    while Event.LOADED not in channel.events or channel.silences or await connection_error((host, port)):
        await asyncio.sleep(_TICK)
    channel.events.add(Event.SERVING)

    # vLLM's own workers would wait for a dead leader for ever, and hold their GPUs. Only a refusal
    # counts, since a slow network or DNS must not end a healthy group.
    refusals = 0
    while refusals < _REFUSALS:
        await asyncio.sleep(_TICK)
        refusals = (
            refusals + 1 if isinstance(await connection_error((host, port)), ConnectionRefusedError) else 0
        )
    channel.failure = channel.failure or ModelstageError(
        Reason.VLLM_FAILED,
        f"The leader at {host}:{port} has stopped serving.",
        "Its log has the cause. Start the whole group again.",
    )


async def wait_for_leaders_end(flags: Flags) -> None:
    """Our ranks compute the answers that the leader is still finishing. Its address may go with its pod."""
    failures = 0
    while failures < _REFUSALS:
        if isinstance(error := await connection_error(_leader(flags)), ConnectionRefusedError):
            return
        failures = failures + 1 if error else 0
        await asyncio.sleep(_TICK)


def _leader(flags: Flags) -> tuple[str, int]:
    return flags.value("master-addr") or flags.value("data-parallel-address") or "127.0.0.1", flags.port
