"""A vLLM that is newer than we know, and has lost a name that only the fast boot uses."""

import pytest

from testbed import models
from testbed.answers import StreamedAnswer
from testbed.engine import START_TIMEOUT, engine_flags, on_gpu
from testbed.process import free_port, start_modelstage, wait_for_http
from tests.support.releases import reporting, without

pytestmark = pytest.mark.engine


def test_it_serves_and_drains_without_a_fork_and_says_so_once(engine_env, tmp_path):
    reporting(tmp_path, vllm="0.99.0" if on_gpu() else "0.99.0+cpu")
    without(tmp_path, "utils/numa_utils.py:_is_auto_numa_available")
    port, env = free_port(), engine_env | {"PYTHONPATH": tmp_path}
    with start_modelstage("serve", models.llama(), *engine_flags(port), "--boot", "fork", env=env) as server:
        wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
        answer = StreamedAnswer(port, 100)
        server.popen.terminate()
        assert answer.rest() == (100, "length")
        result = server.wait()
    (warning,) = result.named("untested_version")
    assert "0.99.0" in warning["message"]
    assert (result.code, len(result.named("drained"))) == (0, 1), result
    assert not any(map(result.named, ("boot", "boot_fallback", "model_class_inspected")))
