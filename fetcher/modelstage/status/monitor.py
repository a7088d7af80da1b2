"""Showing a start as it happens: read-only HTTP routes, and a progress bar on a terminal."""

import asyncio
import contextlib
import dataclasses
import logging
import resource
import socket
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.status.logs import log
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.progress_bar import Bar, progress_bar
from modelstage.status.summary import summarise
from modelstage.system.tasks import BackgroundLoop

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_MAX_CONNECTIONS = 64
_FILES_PER_CONNECTION = 8  # Under a low `ulimit -n`, seven eighths are left for the real work.
_MAX_HEADERS = 64  # Each may take 8 KiB of memory.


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
