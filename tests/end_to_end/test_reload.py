"""A reload gives what a fresh load gives, or is refused and changes nothing, or stops the engine."""

import contextlib
import json

import pytest

from modelstage import stage
from testbed import models
from testbed.architectures import WEIGHTS, rewritten, saved
from testbed.checkpoints import read_files
from testbed.engine import START_TIMEOUT, engine_environment, engine_flags
from testbed.evidence import flipped, sealed
from testbed.process import free_port, http, start_modelstage, wait_for_http
from tests.end_to_end.conftest import Answer

pytestmark = pytest.mark.engine
REFUSED = "The reload is refused, and no weight has changed."


@pytest.fixture
def publish(bucket, setenv, tmp_path):
    """publish(name) seals, uploads and stages one of several models that have one architecture."""
    setenv(bucket.store.env)
    first = saved("LlamaForCausalLM", vocab_size=models.SMOLLM2_VOCABULARY)
    edits = {
        "first": dict,
        "tuned": lambda tensors: {name: tensor.flip(0) for name, tensor in tensors.items()},
        "short": lambda tensors: {name: t for name, t in tensors.items() if "1.mlp.up_proj" not in name},
    }

    def publish(name, weights=None, **config):
        local = rewritten(first, tmp_path / f"{name}-local", edits[weights or name], **config)
        files = sealed(read_files(local))
        if name == "damaged":
            files[WEIGHTS] = flipped(files[WEIGHTS], -1)
        return stage(bucket.upload(files, name), tmp_path / name)

    return publish


def test_a_server_takes_another_model_refuses_a_misfit_and_stops_at_a_failure(
    publish, bucket, engine_env, run_jobs, tmp_path
):
    first, tuned, port = publish("first"), publish("tuned"), free_port()
    # The fresh load is a second engine's, from Python. Its last reload fails, and it must answer no more.
    steps = [tmp_path, first.path, (damaged := publish("damaged", "tuned")).path]
    job = {"do": "reloads", "model": tuned.manifest.source, "steps": steps}
    fresh, refused, (error, reloaded), failed = run_jobs({"job": job})["job"]["value"]
    assert (REFUSED in refused[0], refused[1], error) == (True, fresh, None)
    assert reloaded != fresh
    assert "content_mismatch" in failed[0]
    assert "A reload failed halfway" in failed[1]

    def reload(path=None):
        body = {"method": "reload_weights", "kwargs": {"weights_path": path and str(path)}}
        return http(f"http://127.0.0.1:{port}/collective_rpc", body, timeout=300)[0]

    def status():
        return json.loads(http(f"http://127.0.0.1:{listen}/status")[1])

    listen, answer = free_port(), Answer(fresh)
    flags = ["--verify", "require", "--listen", f"127.0.0.1:{listen}", "--no-enable-prefix-caching"]
    env = bucket.store.env | engine_env | {"VLLM_SERVER_DEV_MODE": "1"}
    with start_modelstage("serve", first.manifest.source, *flags, *engine_flags(port), env=env) as server:
        wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
        assert answer.asked_of(port) == reloaded
        for path in (tmp_path, publish("other", "tuned", rms_norm_eps=0.5).path, publish("short").path):
            assert reload(path) == 500
            assert answer.asked_of(port) == reloaded
        assert (reload(), answer.asked_of(port), status()["errors"]) == (200, reloaded, {})

        assert (reload(tuned.path), answer.asked_of(port)) == (200, fresh)
        now, model = status(), {"source": tuned.manifest.source, "revision": tuned.revision}
        assert (now["phase"], now["models"], now["base_model"]) == (
            "serving",
            [model],
            model | {"name": "first"},
        )
        assert [found["digest"] for found in now["integrity"]] == [tuned.digest]

        with contextlib.suppress(OSError):  # It answers with an error, or not at all.
            reload(damaged.path)
        result = server.wait(60)
    assert (result.code, result.reason) == (4, "content_mismatch"), result
    refusals = [event["reason"] for event in result.named("reload_refused")]
    assert refusals == ["not_staged", "wrong_kind", "wrong_kind"]


@pytest.mark.slow
def test_two_ranks_refuse_together_and_stay_in_step(publish, run_jobs, tmp_path):
    first, tuned = publish("first"), publish("tuned")
    steps = [
        tmp_path,
        tuned.path,
        tmp_path,
        first.path,
        publish("damaged", "tuned").path,
    ]
    job = {"do": "reloads", "model": first.manifest.source, "steps": steps, "tensor_parallel_size": 2}
    results = run_jobs({"job": job}, **engine_environment(ranks=2), VLLM_ENABLE_V1_MULTIPROCESSING="1")
    fresh, *after, failed = results["job"]["value"]
    assert [error and REFUSED in error for error, _ in after] == [True, None, True, None]
    assert [tokens == fresh for _, tokens in after] == [True, False, False, True]
    assert after[1][1] == after[2][1]
    assert [type(each) for each in failed] == [str, str]
