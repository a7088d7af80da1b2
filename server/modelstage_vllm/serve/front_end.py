"""The supervisor's view of vLLM's front end: which one serves, when it begins, and when it has drained.

Those in Rust and for gRPC run no middleware of ours. A headless node has none, and watches its leader's.
"""

import asyncio
import contextlib
import math
import os
import secrets
import socket
import struct
import time
from typing import Self

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import STOPPED
from modelstage.system.environment import variable
from modelstage.system.tasks import cancel
from modelstage_vllm.engine.channel import ENGINE_DEAD, IDLE, SUPERVISOR_VARIABLE, Channel, Event
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.serve.supervisor import STOP_SECONDS, VllmProcess

_LAST_SECONDS = 1.0  # With answers still open, vLLM would not end by itself.
_LONGEST_TIMEOUT = 7 * 24 * 3600  # vLLM has no value for "never", and its waits overflow within a month.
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


async def _wait_for_leaders_end(flags: Flags) -> None:
    """Our ranks compute the answers that the leader is still finishing. Its address may go with its pod."""
    failures = 0
    while failures < _REFUSALS:
        if isinstance(error := await _connection_error(_leader(flags)), ConnectionRefusedError):
            return
        failures = failures + 1 if error else 0
        await asyncio.sleep(_LEADER_TICK)


def _leader(flags: Flags) -> tuple[str, int]:
    return flags.value("master-addr") or flags.value("data-parallel-address") or "127.0.0.1", flags.port


class Drain:
    """After SIGTERM, waits for the requests that are under way. `middleware.py` is the other side.

    Within its `async with` block, vLLM's API servers can join. Leaving it ends the server's phases.
    """

    def __init__(self, flags: Flags, seconds: float, progress: Progress) -> None:
        self._flags = flags
        self._seconds = seconds
        self._progress = progress
        self._name = f"modelstage-{secrets.token_hex(16)}"
        self._api_servers: list[asyncio.Task[bytes]] = []
        self._begun = asyncio.Event()
        self.environment = {SUPERVISOR_VARIABLE: self._name}
        # A front end that takes no middleware has only vLLM's own drain.
        self._vllm_drains = flags.has("shutdown-timeout") or not takes_middleware(flags)
        # Without any timeout, vLLM would kill its own engine, and log that as a crash.
        timeout = math.ceil(min(seconds, _LONGEST_TIMEOUT) if self._vllm_drains else STOP_SECONDS)
        self.arguments = [] if flags.has("shutdown-timeout") else [f"--shutdown-timeout={timeout}"]

    async def __aenter__(self) -> Self:
        self._socket = await asyncio.start_unix_server(
            lambda *line: self._api_servers.append(asyncio.create_task(self._drain_one(*line))),
            f"\0{self._name}",
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._socket.close()
        self._progress.enter(STOPPED)
        await asyncio.gather(*map(cancel, self._api_servers))

    async def run(self, child: VllmProcess) -> float:
        """Returns the seconds that vLLM may then take to stop."""
        self._begun.set()
        if not self._api_servers and Event.SERVING not in child.channel.events:
            return min(self._seconds, STOP_SECONDS)
        began = time.monotonic()
        self._progress.enter("draining")
        log.info("draining", grace_period=self._seconds if math.isfinite(self._seconds) else None)
        idle = _wait_for_leaders_end(self._flags) if self._flags.headless else self._until_idle()
        waits = [asyncio.create_task(idle), asyncio.create_task(child.ended())]
        try:
            done, _ = await asyncio.wait(waits, timeout=self._seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await asyncio.gather(*map(cancel, waits))
        if not done:
            message = f"What is still under way after {self._seconds:g} s is cut off. Raise --grace-period."
            log.warning("drain_expired", message=message)
            return _LAST_SECONDS
        took = time.monotonic() - began
        rest = max(STOP_SECONDS, self._seconds - took)
        answers = {each.result() if each.done() else b"" for each in self._api_servers}
        if failures := answers - {IDLE}:
            why = max(failures).decode() or "an API server has ended"
            log.error("drain_failed", message=f"Answers may be cut off, because {why}.")
            # Where it is only our check that failed, uvicorn still sends what it holds before it ends.
            return STOP_SECONDS if failures & {ENGINE_DEAD, b""} else rest
        if self._vllm_drains:
            return min(rest, self._flags.count("shutdown-timeout", _LONGEST_TIMEOUT) + STOP_SECONDS)
        log.info("drained", seconds=round(took, 3))
        return STOP_SECONDS

    async def _until_idle(self) -> None:
        # Of several API servers, a slow one may join while the others drain.
        while busy := [each for each in self._api_servers if not each.done()]:
            await asyncio.wait(busy)

    async def _drain_one(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        # In this mode, vLLM probes its own API servers, and aborts them all if one answers 503.
        probed = self._flags.has("data-parallel-multi-port-external-lb")
        with contextlib.closing(writer), contextlib.suppress(OSError):  # It has ended.
            peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, uid, _ = struct.unpack("iII", peer)
            if not pid or uid != os.getuid():  # Another container or user must not hold up the drain.
                return IDLE
            await self._begun.wait()
            writer.write(b"/metrics /health" if probed else b"/metrics")
            writer.write_eof()
            return await reader.read()
        return b""
