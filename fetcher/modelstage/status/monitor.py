"""Shows a start: HTTP routes and a progress bar while it happens, and a summary at its end."""

import asyncio
import contextlib
import dataclasses
import logging
import resource
import socket
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import asdict

from aiohttp import web
from aiohttp.typedefs import Handler

from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.status.logs import log, show_instead
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.progress_bar import Bar, progress_bar
from modelstage.status.records import NO_CHECK, Origin
from modelstage.status.summary import Integrity, Status, summarise
from modelstage.system.sizes import format_duration, format_size
from modelstage.system.tasks import BackgroundLoop

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_MAX_CONNECTIONS = 64
_FILES_PER_CONNECTION = 8  # Under a low `ulimit -n`, seven eighths are left for the real work.
_MAX_HEADERS = 64  # Each may take 8 KiB of memory.
_ORIGINS = {
    Origin.STORE.value: "the store",
    Origin.HEAD_START.value: "head start",
    Origin.NEIGHBOUR.value: "other ranks",
    Origin.CACHE.value: "the node cache",
}
_SHORTEST_PHASE = 0.5  # Shorter ones explain nothing.


@contextlib.asynccontextmanager
async def monitored(progress: Progress, listen: tuple[str, int] | None) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as cleanup:
        if listen:
            host, port = listen
            try:
                await cleanup.enter_async_context(_listening(_routes(progress), host, port))
            except OSError as error:
                raise ModelstageError(
                    Reason.BAD_SETTING,
                    f"Cannot listen on {host}:{port}: {error.strerror}.",
                    "Choose another address with --listen.",
                ) from None
            log.info("listening", host=host or "*", port=port)
        async with progress_bar(lambda: Bar.of_start(summarise(progress.all_records()))):
            yield


def _routes(progress: Progress) -> web.Application:
    collector = StatusCollector(progress.all_records)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        staged = progress.snapshot().staged
        return web.Response(text="staged\n" if staged else "not staged\n", status=200 if staged else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(dataclasses.asdict(summarise(progress.all_records())))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=collector.exposition(), headers={"Content-Type": TEXT_FORMAT})

    app = web.Application(middlewares=[_logging_bugs])
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, status, metrics))
    return app


@web.middleware
async def _logging_bugs(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The listener logs nothing. The routes read no part of a request, so their errors can quote none."""
    try:
        return await handler(request)
    except Exception as error:
        if not isinstance(error, web.HTTPException):
            log.error("route_failed", message=as_failure(error).message)
        raise


@contextlib.asynccontextmanager
async def _listening(app: web.Application, host: str, port: int) -> AsyncIterator[None]:
    """Anything in the cluster can reach the port, so no client may use it up, or write to our log.

    It has an event loop of its own, whose complaints can all be dropped: they quote the client.
    """
    cleanup = contextlib.AsyncExitStack()
    with contextlib.closing(BackgroundLoop(cleanup)) as loop:
        await asyncio.wrap_future(loop.submit(_listen(app, host, port, cleanup)))
        yield


async def _listen(app: web.Application, host: str, port: int, cleanup: contextlib.AsyncExitStack) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda *_: None)
    silent = logging.Logger(__name__)
    silent.disabled = True
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=silent,
        max_headers=_MAX_HEADERS,
        auto_decompress=False,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    cleanup.push_async_callback(runner.cleanup)
    most = min(_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _FILES_PER_CONNECTION)

    def accept() -> web.RequestHandler:
        assert runner.server
        # The oldest make room, so that a probe gets in however many others never finish their requests.
        for connection in runner.server.connections[:-most]:
            if connection.transport:
                connection.transport.abort()
        return runner.server()

    # asyncio opens a whole backlog of connections before it calls `accept`. So only the kernel's is long.
    server = await loop.create_server(accept, host or None, port, backlog=1)
    cleanup.callback(server.close)
    for listener in server.sockets:
        with listener.dup() as same:
            same.listen(socket.SOMAXCONN)


def report_start(status: Status, *, name: str, url: str | None) -> None:
    """The `serving` event, or lines for a terminal. Clients use `name`. A node with no API has no `url`."""
    # Drafts, tokenizers and adapters are listed too, in the order in which their staging ended.
    model = max(status.integrity, key=lambda each: each.verified_bytes + each.unverified_bytes, default=None)
    seconds = sum(status.phase_seconds.values())
    load_seconds = max((rank.seconds for rank in status.ranks.values()), default=0.0)
    # Not their sum, since tensor ranks are each handed the same bytes.
    size = max((rank.loaded_bytes for rank in status.ranks.values()), default=0)
    rate = size / load_seconds if load_seconds else None
    rows = {
        "Source": model and model.source,
        "Digest": model and _digest(model),
        "Signer": model and model.signer,
        "URL": url,
        "Time": _time(seconds, status.phase_seconds),
        "Weights": rate and _weights(status, size, load_seconds, rate),
    }
    lines = [f"  {label:<8} {text}" for label, text in rows.items() if text]
    if show_instead(f"Serving {name}", [*lines, ""], colour="green"):
        return
    log.info(
        "serving",
        phase_seconds=status.phase_seconds,
        boot=asdict(status.boot),
        model=name,
        source=model and model.source,
        revision=model and model.revision,
        digest=model and model.digest,
        url=url,
        seconds=round(seconds, 3),
        loaded_bytes=status.loaded_bytes,
        bytes_per_second=rate and round(rate),
    )


def _digest(model: Integrity) -> str:
    digest = model.digest or f"none (revision {model.revision})"
    if model.check == NO_CHECK:
        return f"{digest}, not verified"
    return (
        f"{digest}, {format_size(model.unverified_bytes)} not verified" if model.unverified_bytes else digest
    )


def _time(seconds: float, phases: dict[str, float]) -> str:
    parts = [f"{phase} {format_duration(took)}" for phase, took in phases.items() if took >= _SHORTEST_PHASE]
    return format_duration(seconds) + (f" ({', '.join(parts)})" if parts else "")


def _weights(status: Status, size: int, seconds: float, rate: float) -> str:
    """With their origins, since the rate of what was fetched ahead says nothing about the store."""
    ranks = f" to each of {len(status.ranks)} ranks" if len(status.ranks) > 1 else ""
    text = f"{format_size(size)}{ranks} in {format_duration(seconds)}, {format_size(rate)}/s"
    origins = sum((Counter(rank.bytes_by_origin) for rank in status.ranks.values()), Counter[str]())
    shares = {
        _ORIGINS.get(origin, origin): count / origins.total() for origin, count in origins.most_common()
    }
    return f"{text} ({', '.join(f'{share:.0%} from {origin}' for origin, share in shares.items())})"
