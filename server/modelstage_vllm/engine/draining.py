"""An API server's side of a drain: take no more requests, and say when those under way have ended.

vLLM's own drain begins in the engine, so it aborts a request that is still being read or tokenized, and
answers each later one with an empty 200.

Each API server keeps a connection to the supervisor. To ask for the drain, the supervisor sends the routes
that must go on answering, and ends its half. The API server answers IDLE, or says why it cannot tell.
"""

import asyncio
import contextlib
import json
import logging
import socket
from typing import Any

from modelstage.system.environment import variable
from modelstage_vllm.engine.asgi import App, Message, Receive, Send

SUPERVISOR_VARIABLE = "MODELSTAGE_SUPERVISOR"
"""The name of the supervisor's abstract socket. Only the processes of `serve` have it."""
IDLE = b"idle"
ENGINE_DEAD = b"the engine has died"
OUTPUT_LOGGER = "vllm.v1.engine.async_llm"
_TICK = 0.05
_REFUSAL = {
    "error": {
        "message": "This replica is shutting down. Send the request again.",
        "type": "ServiceUnavailableError",
        "param": None,
        "code": 503,
    }
}


class Draining:
    """ASGI middleware."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._under_way = 0
        self._open_routes: tuple[str, ...] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            if name := variable(SUPERVISOR_VARIABLE):
                supervisor = socket.socket(socket.AF_UNIX)
                supervisor.connect(f"\0{name}")  # uvloop cannot connect to an abstract name.
                line = await asyncio.open_unix_connection(sock=supervisor)
                self._task = asyncio.create_task(self._drain_when_asked(*line, scope["app"]))
        elif self._open_routes is None:
            return await self._count(scope, receive, send)
        elif not scope["path"].rstrip("/").endswith(self._open_routes):
            return await _refuse(scope, send)
        return await self._app(scope, receive, send)

    async def _count(self, scope: Message, receive: Receive, send: Send) -> None:
        self._under_way += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._under_way -= 1

    async def _drain_when_asked(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, app: Any
    ) -> None:
        with contextlib.closing(writer):
            routes = tuple((await reader.read()).decode().split())
            # A Service leaves open connections on a pod that is going. Closed, they are made anew to another.
            with contextlib.suppress(Exception):  # It is a courtesy, and must not end the wait.
                for connection in _connections(app):
                    if hasattr(connection, "cycle"):  # A WebSocket has none, and would be cut.
                        connection.shutdown()
            await asyncio.sleep(_TICK)  # A request that has been read may not have come this far yet.
            self._open_routes = routes
            writer.write(await self._until_idle(app))

    async def _until_idle(self, app: Any) -> bytes:
        try:
            while self._under_way or any(map(_has_unsent_bytes, _connections(app))):
                if getattr(getattr(app.state, "engine_client", None), "errored", False):
                    return ENGINE_DEAD
                await asyncio.sleep(_TICK)
        except Exception as error:
            return f"uvicorn's connections could not be examined ({error!r})".encode()
        logging.getLogger(OUTPUT_LOGGER).addFilter(_is_not_the_engines_end)
        return IDLE


def _is_not_the_engines_end(record: logging.LogRecord) -> bool:
    """By a race of two threads, vLLM 0.32 may log the stop that it was asked for as a crash."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "EngineDeadError"


def _connections(app: Any) -> list[Any]:
    return list(app.state.server.server_state.connections)


def _has_unsent_bytes(connection: Any) -> bool:
    """uvicorn takes a whole answer at once, however slowly the client reads."""
    size = connection.transport.get_write_buffer_size
    with contextlib.suppress(AttributeError):  # A TLS transport that has closed.
        return bool(size())
    return False


async def _refuse(scope: Message, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    headers = [(b"content-type", b"application/json"), (b"connection", b"close"), (b"retry-after", b"1")]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(_REFUSAL).encode()})
