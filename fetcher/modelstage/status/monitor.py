"""Showing a start as it happens: read-only HTTP routes, and a progress bar on a terminal."""

import asyncio
import contextlib
import dataclasses
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.summary import FAILED, Status, summarise
from modelstage.system.sizes import format_size
from modelstage.system.tasks import cancel

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_BAR_WIDTH = 24


@contextlib.asynccontextmanager
async def monitored(progress: Progress, listen: tuple[str, int] | None) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as cleanup:
        if listen:
            runner = web.AppRunner(_routes(progress), access_log=None, shutdown_timeout=0.1)
            await runner.setup()
            cleanup.push_async_callback(runner.cleanup)
            host, port = listen
            try:
                await web.TCPSite(runner, host or None, port).start()
            except OSError as error:
                raise ModelstageError(
                    Reason.BAD_SETTING,
                    f"Cannot listen on {host}:{port}: {error.strerror}.",
                    "Choose another address with --listen.",
                ) from None
            log.info("listening", host=host or "*", port=port)
        if sys.stderr.isatty():
            cleanup.push_async_callback(cancel, asyncio.create_task(_draw(progress)))
        yield


def _routes(progress: Progress) -> web.Application:
    collector = StatusCollector(progress.all_records)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        staged = progress.record.staged
        return web.Response(text="staged\n" if staged else "not staged\n", status=200 if staged else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(dataclasses.asdict(summarise(progress.all_records())))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=collector.exposition(), headers={"Content-Type": TEXT_FORMAT})

    app = web.Application()
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, status, metrics))
    return app


async def _draw(progress: Progress) -> None:
    shown = ""
    try:
        while True:
            if (line := _bar(summarise(progress.all_records()))) != shown:
                shown = line
                print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            await asyncio.sleep(0.1)
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _bar(status: Status) -> str:
    if status.phase == "loading":
        filled = round(status.progress * _BAR_WIDTH)
        eta = "" if status.eta_seconds is None else f", {status.eta_seconds:.0f} s left"
        amount = f"{format_size(status.loaded_bytes)} of {format_size(status.expected_bytes)}"
        return f"loading [{'#' * filled:-<{_BAR_WIDTH}}] {amount}{eta} "
    if status.phase in ("staged", "booting", "warming", "serving", FAILED):
        return ""  # vLLM has the terminal.
    return f"{status.phase}: {format_size(status.fetch_bytes)} read "
