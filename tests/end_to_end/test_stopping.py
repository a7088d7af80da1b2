"""How a server ends: after SIGTERM, and when vLLM fails."""

import contextlib
import signal
from http.client import HTTPConnection

import pytest

from testbed import models
from testbed.answers import HalfSentRequest, StreamedAnswer
from testbed.engine import START_TIMEOUT, engine_flags
from testbed.process import free_port, http, modelstage, start_modelstage, wait_for_http, wait_until
from tests.support.plugins import plugin
from tests.support.pod import scrape

pytestmark = pytest.mark.engine

# Holds up vLLM's stop between closing its sockets and ending their reader, as a busy machine may.
SLOW_LOG = """
    import logging, time

    def slowly(record):
        if "MPClient: complete" in record.getMessage():
            print("held up", flush=True)
            time.sleep(0.3)
        return True

    logging.getLogger("vllm.v1.engine.core_client").addFilter(slowly)
"""


@pytest.fixture
def serving(engine_env, tmp_path):
    env = engine_env | plugin(tmp_path, SLOW_LOG)

    @contextlib.contextmanager
    def serving(*flags):
        port = free_port()
        with start_modelstage("serve", models.llama(), *engine_flags(port), *flags, env=env) as server:
            wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
            yield server, port

    return serving


@pytest.mark.parametrize("api_servers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_accepted_requests_finish_after_sigterm_and_then_the_server_ends(api_servers, serving):
    with serving("--api-server-count", api_servers) as (server, port):
        assert server.wait_for_event("serving")["url"] == f"http://127.0.0.1:{port}"
        wait_until(lambda: server.result().stderr.count("startup complete") == api_servers, process=server)
        idle = HTTPConnection("127.0.0.1", port, timeout=60)
        idle.request("GET", "/health")
        idle.getresponse().read()
        unsent, streamed = HalfSentRequest(port, 5), [StreamedAnswer(port, 200) for _ in range(3)]
        server.popen.terminate()

        assert idle.sock.recv(1) == b""
        wait_for_http(f"http://127.0.0.1:{port}/health", status=503, process=server)
        status, text = http(f"http://127.0.0.1:{port}/v1/completions", {"prompt": "Late"})
        assert (status, "shutting down" in text) == (503, True)
        assert scrape(port)["phase/draining"] == 1
        assert [answer.rest() for answer in streamed] == [(200, "length")] * 3
        assert unsent.rest() == (5, "length")

        result = server.wait()
    assert (result.code, len(result.named("drained")), result.named("failed")) == (0, 1, []), result
    assert "held up" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("again", [False, True])
def test_a_request_that_never_ends_is_cut_by_the_grace_period_or_a_second_signal(again, serving):
    with serving("--grace-period", 3600 if again else 2) as (server, port):
        stuck = HalfSentRequest(port, 5)
        assert StreamedAnswer(port, 1).rest() == (1, "length")
        server.popen.terminate()
        server.wait_for_event("draining")
        result = server.stop(signal.SIGINT) if again else server.wait()
        with pytest.raises(ConnectionError):
            stuck.rest()
    assert (result.code, bool(result.named("drain_expired"))) == (0, not again)


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        pytest.param(["--max-model-len", 10**7], {}, "max_model_len (10000000) is greater than", id="config"),
        pytest.param(
            ["--kv-cache-memory-bytes", 100_000],
            {"VLLM_CPU_KVCACHE_SPACE": None},
            "ValueError: No available memory for the cache blocks",
            id="engine",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["--worker-extension-cls", "missing_sk_secret.Class", "--distributed-executor-backend", "mp"],
            {"VLLM_API_KEY": "missing_sk_secret"},
            "ModuleNotFoundError: No module named '***'",
            id="worker-of-the-second-try",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_termination_message_has_vllms_own_cause(flags, env, cause, engine_env, tmp_path):
    flags = [*engine_flags(free_port()), *flags, "--termination-log", tmp_path / "why"]
    result = modelstage("serve", models.llama(), *flags, env=engine_env | env, timeout=START_TIMEOUT)
    message = (tmp_path / "why").read_text()
    assert (result.code, result.reason) == (1, "vllm_failed")
    assert cause in message
    assert "above" not in message
