"""The examples of docs/ray.md, unchanged, with the engine on a node that shares no cache with the driver."""

import json

import pytest

from testbed.engine import START_TIMEOUT, on_gpu
from testbed.models import smollm2
from testbed.process import http, wait_until
from testbed.stores import minio_server
from tests.server.ray.cluster import HEAD, ray_cluster
from tests.server.ray.examples import save_example
from tests.support.isolation import isolated

pytestmark = [pytest.mark.engine, pytest.mark.skipif(on_gpu(), reason="The examples are set for a CPU")]

SERVER = "http://127.0.0.1:8000"


@pytest.fixture
def model():
    """A fixture, so that it is downloaded before the test loses the network."""
    return smollm2()


def assert_each_node_staged_and_no_key_was_logged(cluster, store, driver):
    (worker,) = cluster.workers
    assert len(cluster.staged(HEAD)) == 1
    assert cluster.staged(worker) == cluster.staged(HEAD)
    logs = cluster.logs() + driver.stdout + driver.stderr
    assert "load_format=modelstage" in logs
    assert store.credentials.secret_key not in logs
    assert store.credentials.access_key not in logs


@isolated
@pytest.mark.slow
def test_ray_data_runs_a_batch_from_s3(model, home, engine_env):
    env = engine_env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with minio_server() as store, ray_cluster(home, store.env | env) as cluster:
        store.bucket("models").upload(model, "SmolLM2-135M-Instruct")

        driver = cluster.run("python", save_example("batch.py", home))

        assert driver.code == 0, str(driver)
        assert "capital of France is Paris" in driver.stdout, str(driver)
        assert "capital of Japan is Tokyo" in driver.stdout, str(driver)
        for stage in ("ChatTemplateUDF", "TokenizeUDF", "vLLMEngineStageUDF", "DetokenizeUDF"):
            assert f"MapBatches({stage})" in cluster.logs("ray-data*")
        assert_each_node_staged_and_no_key_was_logged(cluster, store, driver)


@pytest.mark.slow
@isolated
def test_ray_serve_answers_and_streams_from_s3(model, home, engine_env):
    with minio_server() as store, ray_cluster(home, store.env | engine_env) as cluster:
        store.bucket("models").upload(model, "SmolLM2-135M-Instruct")

        driver = cluster.run("serve", "run", "--non-blocking", save_example("serve.yaml", home))
        assert driver.code == 0, str(driver)

        def running():
            controller = cluster.logs("controller_*.log")
            assert "Traceback" not in controller, controller[-6000:]
            return any(
                "LLMServer" in line and "started successfully" in line for line in controller.splitlines()
            )

        wait_until(running, START_TIMEOUT)
        wait_until(lambda: "smollm2" in http(f"{SERVER}/v1/models")[1], 120)
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"model": "smollm2", "messages": [question], "max_tokens": 16, "temperature": 0}

        status, text = http(f"{SERVER}/v1/chat/completions", body, timeout=120)
        assert status == 200, text
        answer = json.loads(text)["choices"][0]["message"]["content"]
        assert "Paris" in answer

        status, text = http(f"{SERVER}/v1/chat/completions", body | {"stream": True}, timeout=120)
        *chunks, last = [line.removeprefix("data: ") for line in text.splitlines() if line]
        pieces = [json.loads(chunk)["choices"][0]["delta"].get("content") or "" for chunk in chunks]
        assert (status, last) == (200, "[DONE]")
        assert len(list(filter(None, pieces))) > 1
        assert "".join(pieces) == answer
        assert_each_node_staged_and_no_key_was_logged(cluster, store, driver)
