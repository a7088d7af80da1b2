"""After SIGTERM, waits for the requests that are under way. `middleware.py` is the other side."""

import asyncio
import contextlib
import math
import os
import secrets
import socket
import struct
import time
from typing import Self

from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import STOPPED
from modelstage.system.tasks import cancel
from modelstage_vllm.engine.channel import ENGINE_DEAD, IDLE, SUPERVISOR_VARIABLE, Event
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.serve.front_end import takes_middleware, wait_for_leaders_end
from modelstage_vllm.serve.supervisor import STOP_SECONDS, VllmProcess

_LAST_SECONDS = 1.0  # With answers still open, vLLM would not end by itself.
_LONGEST_TIMEOUT = 7 * 24 * 3600  # vLLM has no value for "never", and its waits overflow within a month.


class Drain:
    """Within its `async with` block, vLLM's API servers can join. Leaving it ends the server's phases."""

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
        idle = wait_for_leaders_end(self._flags) if self._flags.headless else self._until_idle()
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
