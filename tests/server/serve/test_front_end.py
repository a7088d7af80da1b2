"""The front ends that take no middleware. A socket of the test's stands where vLLM would listen."""

import os
import signal
import socket
import time

import pytest

from modelstage import ModelstageError
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.serve.front_end import settle_front_end
from testbed.checkpoints import checkpoint, write_files
from testbed.engine import engine_environment
from testbed.process import MODELSTAGE, free_port
from tests.server.serve.launching import launched

RUST = {"VLLM_USE_RUST_FRONTEND": "1"}


@pytest.fixture
def serve(tmp_path):
    model = write_files(checkpoint(), tmp_path / "tiny")
    return lambda flags, env: launched([MODELSTAGE, "serve", model, *flags], engine_environment() | env)


@pytest.mark.parametrize(
    ("flags", "env", "on_file"), [(["--grpc"], {}, False), ([], RUST, False), ([], RUST, True)]
)
def test_it_gets_no_middleware_and_is_serving_once_it_listens(flags, env, on_file, serve, tmp_path):
    port, path = free_port(), str(tmp_path / "s")
    flags = [
        *flags,
        "--grace-period",
        20,
        *(["--uds", path] if on_file else ["--host", "127.0.0.1", "--port", port]),
    ]
    with (
        serve(flags, env) as (server, arguments, _),
        socket.socket(socket.AF_UNIX if on_file else socket.AF_INET) as listener,
    ):
        os.kill(pid := server.wait_for_event("vllm_started")["pid"], signal.SIGSTOP)
        assert not any(argument.startswith("--middleware") for argument in arguments)
        assert arguments[-1] == "--shutdown-timeout=20"
        listener.bind(path if on_file else ("127.0.0.1", port))
        time.sleep(1)
        assert not server.result().named("serving")
        listener.listen()
        assert server.wait_for_event("serving")
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("value", "flags", "settled"),
    [("auto", [], "0"), (' "Auto"', [], "0"), ("", [], "0"), ("auto", ["--grpc-port=1"], "1")],
)
def test_vllm_gets_no_choice_of_front_end_that_we_would_not_know_of(value, flags, settled, serve):
    with serve(flags, {"VLLM_USE_RUST_FRONTEND": value}) as (_, arguments, variables):
        assert variables["VLLM_USE_RUST_FRONTEND"] == settled
        assert any(argument.startswith("--middleware") for argument in arguments) == (settled == "0")


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ([], {"VLLM_USE_RUST_FRONTEND": "yes"}, "0, 1 or auto"),
        (["--api-key", ""], {}, "API key is empty"),
        (["--api-k="], {"VLLM_API_KEY": "key"}, "API key is empty"),
        (["--api-key", "None"], {}, "API key is empty"),
        ([], {"VLLM_API_KEY": ""}, "API key is empty"),
        (["--grpc", "--api-key", "key"], {}, "ignores an API key"),
        (["--grpc"], {"VLLM_API_KEY": "key"}, "ignores an API key"),
        (["--grpc", "--ssl-certfile", "tls.crt"], {}, "TLS certificate"),
    ],
)
def test_a_server_that_would_be_open_by_mistake_is_refused(flags, env, cause, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ModelstageError, match=f"^bad_setting.*{cause}"):
        settle_front_end(Flags(flags))


def test_a_config_file_with_an_equals_sign_reaches_vllm_in_the_spelling_that_it_reads(serve, tmp_path):
    (config := tmp_path / "c.yaml").write_text("api-key: key")
    with serve([f"--config={config}"], {"VLLM_API_KEY": ""}) as (_, arguments, _):
        assert arguments[arguments.index("--config") + 1] == str(config)


def test_a_port_that_was_open_before_vllm_began_is_anothers(serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        flags = ["--grpc", "--host", "127.0.0.1", "--port", other.getsockname()[1]]
        with serve(flags, {}) as (server, _, _):
            time.sleep(1)
            assert not server.result().named("serving")
