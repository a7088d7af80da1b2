"""An HTTP port that anything in the cluster can reach. No client can use it up, or write to our log."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from modelstage.system.tasks import BackgroundLoop

_MAX_CONNECTIONS = 64
_FILES_PER_CONNECTION = 8  # Under a low `ulimit -n`, seven eighths are left for the real work.
_MAX_HEADERS = 64  # Each may take 8 KiB of memory.


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[None]:
    """Serve from an event loop of its own, whose complaints can all be dropped: they quote the client."""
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
