"""Which of vLLM's front ends serves, and how its port shows that it has begun or ended.

Those in Rust and for gRPC run no middleware of ours. A headless node has none, and watches its leader's.
"""

import asyncio
import os

from modelstage.errors import ModelstageError, Reason
from modelstage.system.environment import variable
from modelstage_vllm.engine.channel import Channel, Event
from modelstage_vllm.engine.flags import Flags

_LEADER_TICK = 1.0
_REFUSALS = 5
_RUST = "VLLM_USE_RUST_FRONTEND"
_API_KEY = "VLLM_API_KEY"
_TICK = 0.2
_CONNECT_SECONDS = 1.0


def settle_front_end(flags: Flags) -> None:
    """Leave vLLM no choice that we would not know of, and no way to serve unprotected by mistake."""
    choice = (variable(_RUST) or "0").lower()
    if choice == "auto":  # Beside a plugin such as ours, vLLM takes Python wherever it can.
        choice = "1" if flags.has("grpc-port") else "0"
    if not choice.isdecimal():
        raise ModelstageError(Reason.BAD_SETTING, f"{_RUST} is {choice!r}.", "Set it to 0, 1 or auto.")
    if _RUST in os.environ:
        os.environ[_RUST] = choice

    keys = flags.values("api-key") or ([os.environ[_API_KEY]] if _API_KEY in os.environ else [])
    if keys and all(key.strip() in ("", "None") for key in keys):
        problem = "The API key is empty, so vLLM would let everybody in."
        raise ModelstageError(Reason.BAD_SETTING, problem, f"Set it, or leave out --api-key and {_API_KEY}.")
    if flags.has("grpc") and (keys or flags.has("ssl-certfile")):
        problem = "With --grpc, vLLM ignores an API key and a TLS certificate."
        raise ModelstageError(Reason.BAD_SETTING, problem, "Leave them out, and put a proxy in front of it.")


def uses_rust() -> bool:
    return bool((variable(_RUST) or "").strip("0"))


def takes_middleware(flags: Flags) -> bool:
    return not (uses_rust() or flags.has("grpc"))


def url_of(flags: Flags) -> str | None:
    """Where a client on this machine finds the server."""
    if flags.headless:
        return None
    if isinstance(address := _address(flags), str):
        return f"unix:{address}"
    host, port = address
    secure = flags.has("ssl-keyfile") and flags.has("ssl-certfile")
    scheme = "grpc" if flags.has("grpc") else "https" if secure else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _address(flags: Flags) -> str | tuple[str, int]:
    host = flags.value("host") or "0.0.0.0"
    path = None if flags.has("grpc") else flags.value("uds")
    return path or ({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host).strip("[]"), flags.port)


async def watch_port(flags: Flags, channel: Channel) -> None:
    """It serves once the port opens. Both listen only once their engines are ready."""
    address = _address(flags)
    while not await _connection_error(address):  # vLLM has hardly begun, so that is another server.
        await asyncio.sleep(_TICK)
    while await _connection_error(address) or channel.silences:
        await asyncio.sleep(_TICK)
    channel.events.add(Event.SERVING)


async def _connection_error(address: str | tuple[str, int]) -> OSError | None:
    """Why a socket file, or a host's port, cannot be reached, if it cannot."""
    if isinstance(address, str):
        opening = asyncio.open_unix_connection(address)
    else:
        opening = asyncio.open_connection(*address)
    try:
        _, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
    except OSError as error:
        return error
    writer.close()
    return None


async def follow_leader(flags: Flags, channel: Channel) -> None:
    """It serves once our ranks have loaded and the leader's port is open. It fails once it has closed."""
    host, port = _leader(flags)
    while Event.LOADED not in channel.events or channel.silences or await _connection_error((host, port)):
        await asyncio.sleep(_LEADER_TICK)
    channel.events.add(Event.SERVING)

    # vLLM's own workers would wait for a dead leader for ever, and hold their GPUs. Only a refusal
    # counts, since a slow network or DNS must not end a healthy group.
    refusals = 0
    while refusals < _REFUSALS:
        await asyncio.sleep(_LEADER_TICK)
        error = await _connection_error((host, port))
        refusals = refusals + 1 if isinstance(error, ConnectionRefusedError) else 0
    channel.failure = channel.failure or ModelstageError(
        Reason.VLLM_FAILED,
        f"The leader at {host}:{port} has stopped serving.",
        "Its log has the cause. Start the whole group again.",
    )


async def wait_for_leaders_end(flags: Flags) -> None:
    """Our ranks compute the answers that the leader is still finishing. Its address may go with its pod."""
    failures = 0
    while failures < _REFUSALS:
        if isinstance(error := await _connection_error(_leader(flags)), ConnectionRefusedError):
            return
        failures = failures + 1 if error else 0
        await asyncio.sleep(_LEADER_TICK)


def _leader(flags: Flags) -> tuple[str, int]:
    return flags.value("master-addr") or flags.value("data-parallel-address") or "127.0.0.1", flags.port
