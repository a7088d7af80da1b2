"""What `serve` adds to vLLM's API server, through its own --middleware flag."""

import os

from modelstage.options import Options
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.records import API, read_records
from modelstage_vllm.engine.asgi import App, Message, Receive, Send
from modelstage_vllm.engine.channel import Event, tell
from modelstage_vllm.engine.draining import Draining


class ModelstageMiddleware:
    """Records that the server is up, and adds our series where vLLM leaves out the plugin's collector."""

    def __init__(self, app: App) -> None:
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
