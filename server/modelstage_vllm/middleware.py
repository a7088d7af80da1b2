"""What `serve` adds to vLLM's API server with --middleware: its status, our metrics and the drain."""

import asyncio
import contextlib
import json
import logging
import os
import socket
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Send

from modelstage.options import Options
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.records import API, read_records
from modelstage.system.environment import variable
from modelstage_vllm.engine.channel import ENGINE_DEAD, IDLE, SUPERVISOR_VARIABLE, Event, tell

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


class ModelstageMiddleware:
    """Records that the server is up, and adds our series where vLLM leaves out the plugin's collector."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = Draining(app)
        self._state_dir = Options.read().state_dir

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        is_metrics = scope.get("path", "").rstrip("/").endswith("/metrics")
        if scope["type"] == "lifespan":
            send = self._noting_startup(send)
        elif is_metrics and "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            # Only the plain, uncompressed text format can be appended to.
            scope["headers"] = _without(scope["headers"], b"accept", b"accept-encoding")
            send = self._adding_metrics(send)
        await self._app(scope, receive, send)

    def _noting_startup(self, send: Send) -> Send:
        async def wrapped(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                progress = Progress(self._state_dir, API)
                progress.enter("serving")
                progress.close()
                tell(Event.SERVING)
            await send(message)

        return wrapped

    def _adding_metrics(self, send: Send) -> Send:
        ours = b""

        async def wrapped(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start" and message["status"] == 200:
                ours = StatusCollector(lambda: read_records(self._state_dir)).exposition()
                message["headers"] = _without(message["headers"], b"content-length")
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                message["body"] = message.get("body", b"") + ours
            await send(message)

        return wrapped


def _without(headers: list[tuple[bytes, bytes]], *names: bytes) -> list[tuple[bytes, bytes]]:
    return [pair for pair in headers if pair[0].lower() not in names]


class Draining:
    """An API server's side of a drain: take no more requests, and say when those under way have ended.

    vLLM's own drain begins in the engine, so it aborts a request that is still being read or tokenized, and
    answers each later one with an empty 200.
    """

    def __init__(self, app: ASGIApp) -> None:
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
