"""Both sides of the drain, with real uvicorn and sockets. tests/end_to_end has it with vLLM."""

import asyncio
import contextlib
import logging
import math
import socket
import types

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.middleware import OUTPUT_LOGGER, Draining
from modelstage_vllm.serve.front_end import Drain
from modelstage_vllm.serve.supervisor import STOP_SECONDS, VllmProcess
from testbed.process import http, wait_for_http

LARGE = 50_000_000


@contextlib.asynccontextmanager
async def api_server(change=lambda app: None):
    app = Starlette(routes=[Route("/large", Response(b"x" * LARGE)), Route("/health", Response())])
    app.add_middleware(Draining)
    app.state.server = server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    change(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        yield listener.getsockname()[1]
        server.should_exit = True
        await serving


@contextlib.asynccontextmanager
async def draining_with_an_unread_answer(flags, setenv, change=lambda app: None, path="/large"):
    async with Drain(Flags(flags), math.inf, Progress()) as drain:
        setenv(drain.environment)
        with VllmProcess("spawn", Options()) as child:
            async with api_server(change) as port:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
                await reader.readuntil(b"\r\n\r\n")
                draining = asyncio.create_task(drain.run(child))
                await asyncio.wait([draining], timeout=1)
                yield draining, reader, f"http://127.0.0.1:{port}"
                writer.close()
                await draining


def outcomes(caplog):
    return [record.modelstage["event"] for record in caplog.records if hasattr(record, "modelstage")][-1:]


def test_it_waits_until_a_slow_client_has_its_whole_answer(setenv, caplog):
    caplog.set_level(logging.INFO, "modelstage")

    async def main():
        async with draining_with_an_unread_answer([], setenv) as (draining, reader, _):
            assert not draining.done()
            assert len(await reader.read()) == LARGE
            assert await asyncio.wait_for(draining, 60) == STOP_SECONDS

    asyncio.run(main())
    assert outcomes(caplog) == ["drained"]


@pytest.mark.parametrize(
    "server",
    [None, types.SimpleNamespace(server_state=types.SimpleNamespace(connections=[object()]))],
    ids=["no connections", "no transport"],
)
def test_where_uvicorn_has_changed_it_still_waits_for_requests_but_claims_no_success(server, setenv, caplog):
    finish = asyncio.Event()

    async def slow():
        await finish.wait()
        yield b"the end"

    def change(app):
        app.state.server = server
        app.add_route("/slow", StreamingResponse(slow()))

    async def main():
        async with draining_with_an_unread_answer([], setenv, change, "/slow") as (draining, reader, _):
            assert not draining.done()
            finish.set()
            await reader.readuntil(b"the end")
            assert await asyncio.wait_for(draining, 60) == math.inf  # For uvicorn to send what it holds.

    asyncio.run(main())
    assert outcomes(caplog) == ["drain_failed"]


def test_the_wait_ends_when_the_engine_has_died(setenv, caplog):
    engine = types.SimpleNamespace(errored=False)

    def change(app):
        app.state.engine_client = engine

    async def main():
        async with draining_with_an_unread_answer([], setenv, change) as (draining, _, _):
            assert not draining.done()
            engine.errored = True
            assert await asyncio.wait_for(draining, 60) == STOP_SECONDS

    asyncio.run(main())
    assert outcomes(caplog) == ["drain_failed"]


def test_without_a_grace_period_vllm_still_gets_a_number_and_is_held_to_the_users(setenv):
    assert Drain(Flags(["--grpc"]), math.inf, Progress()).arguments == ["--shutdown-timeout=604800"]

    async def main():
        async with draining_with_an_unread_answer(["--shutdown-timeout=30"], setenv) as (draining, reader, _):
            await reader.read()
            return await draining

    assert asyncio.run(main()) == 30 + STOP_SECONDS


@pytest.mark.parametrize(("flags", "health"), [([], 503), (["--data-parallel-multi-port-external-lb"], 200)])
def test_health_fails_unless_vllm_itself_would_abort_on_that(flags, health, setenv):
    async def main():
        async with draining_with_an_unread_answer(flags, setenv) as (_, _, url):
            return [(await asyncio.to_thread(http, url + path))[0] for path in ("/health", "/large")]

    assert asyncio.run(main()) == [health, 503]


def test_an_api_server_that_starts_during_the_drain_is_drained_too(setenv):
    async def main():
        async with draining_with_an_unread_answer([], setenv), api_server() as port:
            await asyncio.to_thread(wait_for_http, f"http://127.0.0.1:{port}/health", 30, status=503)
            return await asyncio.to_thread(http, f"http://127.0.0.1:{port}/large")

    status, text = asyncio.run(main())
    assert (status, "shutting down" in text) == (503, True)


def test_only_the_engines_end_after_the_last_answer_is_left_out_of_the_log(setenv, monkeypatch):
    from vllm.v1.engine.exceptions import EngineDeadError

    logger, logged = logging.getLogger(OUTPUT_LOGGER), []
    monkeypatch.setattr(logger, "filters", [])
    monkeypatch.setattr(logger, "callHandlers", lambda record: logged.append(record.msg))

    async def main():
        async with draining_with_an_unread_answer([], setenv):
            logger.error("died during an answer", exc_info=EngineDeadError())

    asyncio.run(main())
    logger.error("stopped", exc_info=EngineDeadError())
    logger.error("another error", exc_info=KeyError())
    logger.error("a message")
    assert logged == ["died during an answer", "another error", "a message"]
