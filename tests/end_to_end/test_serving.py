"""The fetcher and the server as two processes that share a directory, as in a pod."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from testbed import faults, models
from testbed.checkpoints import read_files, shard_names
from testbed.engine import START_TIMEOUT, ask, chat, complete, engine_flags
from testbed.evidence import sealed
from testbed.link import Link
from testbed.process import (
    BIN,
    MODELSTAGE,
    Process,
    free_port,
    http,
    modelstage,
    start_modelstage,
    wait_for_http,
    wait_until,
)
from testbed.procfs import running
from testbed.signatures import key_pair
from tests.end_to_end import variants
from tests.support.pod import memory_volume, scrape, with_own_folders, with_read_only

pytestmark = pytest.mark.engine

SHM = Path("/dev/shm")


@pytest.fixture
def state():
    with memory_volume() as folder:
        yield folder


@pytest.fixture
def env(bucket, engine_env):
    """Credentials, and nothing about where the store is. One process fewer also starts sooner."""
    return bucket.store.credentials.env | engine_env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def serving(process, port):
    wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=process)


def test_a_pod_answers_a_chat_request_and_shows_its_load(bucket, relay, engine_env, state, tmp_path):
    uri, size = bucket.upload(models.smollm2(), "org/SmolLM2"), models.weight_bytes(models.smollm2())
    side, port, shared = free_port(), free_port(), ["--state-dir", state]
    relay.link = Link(60e6)
    fetch = [
        "fetch",
        uri,
        tmp_path,
        "--sidecar",
        "--listen",
        f"127.0.0.1:{side}",
        "--head-start",
        "64Mi",
        *shared,
    ]
    # Otherwise whichever of the two came first would fill the buffer.
    flags = [*shared, "--head-start", "0", *engine_flags(port)]
    serve = with_read_only(tmp_path, [MODELSTAGE, "serve", tmp_path, *flags])
    with (
        start_modelstage(*fetch, env=relay.env) as sidecar,
        Process(serve, env=bucket.store.credentials.env | engine_env) as server,
    ):
        during = []

        def watch():
            if (series := scrape(side)).get("phase/loading"):
                during.append(series)
            return series.get("phase/serving")

        wait_until(watch, START_TIMEOUT, process=server)
        serving(server, port)
        assert "Paris" in chat(port, "What is the capital of France?")
        assert [model["id"] for model in ask(port, "/v1/models")["data"]] == ["SmolLM2"]

        for name in ("load_bytes_total/0", "load_duration_seconds/0", "load_throughput_bytes_per_second/0"):
            assert len({series[name] for series in during}) >= 3, name
        after = scrape(port)
        assert after["load_bytes_total/0"] == after["load_expected_bytes/0"] == size
        assert after["load_throughput_bytes_per_second/0"] == pytest.approx(
            size / after["load_duration_seconds/0"]
        )
        assert 60e6 < after["load_head_start_bytes_total/0"] <= 64 * 2**20
        assert after == scrape(side)
        assert json.loads(http(f"http://127.0.0.1:{side}/status")[1])["progress"] == 1
        assert relay.bytes_sent(faults.reads(".safetensors")) < 1.01 * size
        assert sum(map(len, read_files(tmp_path).values())) < 5e6
        assert (server.stop().code, sidecar.stop().code) == (0, 0)


def test_a_shard_replaced_in_the_load_stops_the_server_and_only_a_new_fetch_takes_the_new_model(
    bucket, relay, env, state, tmp_path
):
    old, new, dest, port = models.llama(seed=1), models.llama(), tmp_path / "model", free_port()
    assert modelstage("fetch", bucket.upload(old), dest, env=relay.env).code == 0
    flags = [
        "--state-dir",
        state,
        "--head-start",
        "0",
        "--termination-log",
        tmp_path / "why",
        *engine_flags(port),
    ]
    command = with_read_only(dest, [MODELSTAGE, "serve", dest, *flags])
    last = shard_names(read_files(old))[-1]
    relay.inject(
        faults.first(lambda: bucket.upload(new)), when=lambda r: faults.from_streamer(r) and last in r.path
    )
    with Process(command, env=env) as server:
        result = server.wait(START_TIMEOUT)
    assert (result.code, result.reason, result.named("serving")) == (4, "source_changed", []), result
    assert (tmp_path / "why").read_text().startswith("source_changed: ")

    with Process(command, env=env) as server:
        assert server.wait(START_TIMEOUT).reason == "source_changed"
    assert modelstage("fetch", bucket.uri("model"), dest, env=relay.env).code == 0

    # The next start also has an adapter and a tokenizer by URI, and vLLM's multiprocess metrics.
    (tmp_path / "prometheus").mkdir()
    command += ["--enable-lora", "--lora-modules", f"tuned={bucket.upload(variants.adapter(), 'lora')}"]
    command += ["--tokenizer", bucket.upload(old, "words")]
    with Process(command, env=env | {"PROMETHEUS_MULTIPROC_DIR": tmp_path / "prometheus"}) as server:
        serving(server, port)
        revision = json.loads(modelstage("check", bucket.uri("model"), "--json", env=relay.env).stdout)[
            "model"
        ]["revision"]
        series = scrape(port)
        assert series[f"model_info/{revision}/{bucket.uri('model')}"] == 1
        assert (series["errors_total/source_changed"], series["load_bytes_total/0"]) == (
            2,
            models.weight_bytes(new),
        )
        body = {"prompt": "Once", "temperature": 0, "max_tokens": 16}
        answers = [
            ask(port, "/v1/completions", body | {"model": name})["choices"][0]["text"]
            for name in ("model", "tuned")
        ]
        assert answers[0] != answers[1]


@pytest.mark.slow
def test_a_warm_cache_is_signed_restored_and_dropped_if_vllm_fails_with_it(bucket, env, tmp_path):
    key, public = key_pair(tmp_path)
    uri, port = bucket.upload(sealed(read_files(models.llama()), key)), free_port()
    flags = ["--warm-cache", bucket.uri("warm"), "--cache-dir", tmp_path / "disk", *engine_flags(port)]
    flags += ["--signed-by", public]

    def fresh_pod(*more):
        shutil.rmtree(tmp_path / "disk", ignore_errors=True)
        return start_modelstage("serve", uri, *flags, *more, env=bucket.store.env | env)

    with fresh_pod("--no-warm-cache-read-only", "--sign-key", key) as first:
        first.wait_for_event("warm_cache_published", START_TIMEOUT)
        serving(first, port)
        answer = complete(port, "Once")
    with fresh_pod() as second:
        pid = second.wait_for_event("vllm_started")["pid"]
        assert second.result().named("warm_cache_hit")
        assert list((tmp_path / "disk").glob("warm/*/vllm/modelinfos/*Llama*.json"))
        os.kill(pid, signal.SIGSEGV)  # As a bad kernel in the cache would.
        serving(second, port)
        assert (complete(port, "Once"), scrape(port)["warm_cache/broken"]) == (answer, 1)


@pytest.mark.slow
def test_the_watchdog_ends_a_worker_that_is_frozen_and_frees_its_shared_memory(bucket, relay, env):
    rule = relay.inject(faults.stall(), when=faults.from_streamer)
    flags = ["--timeout", "12", "--head-start", "0", "--distributed-executor-backend", "mp"]
    command = [MODELSTAGE, "serve", bucket.upload(models.llama()), *flags, *engine_flags(free_port())]
    with Process(with_own_folders([SHM], command), env=relay.env | env) as server:
        wait_until(lambda: rule.hits, START_TIMEOUT, process=server)
        shm = os.open(f"/proc/{server.pid}/root{SHM}", os.O_RDONLY)  # It keeps the mount alive.
        during = os.listdir(shm)
        os.killpg(server.wait_for_event("vllm_started")["pid"], signal.SIGSTOP)
        result = server.wait()
    after = os.listdir(shm)
    os.close(shm)
    assert (result.code, result.reason) == (5, "store_stalled"), result
    assert "frozen" in result.named("failed")[0]["message"]
    assert ("psm_" in str(during), "psm_" in str(after)) == (True, False)


@pytest.mark.slow
def test_a_dead_engine_is_a_failure_even_if_no_record_fits_in_dev_shm(bucket, env):
    port = free_port()
    # vLLM needs a little of /dev/shm to start at all, so the state has a full volume to itself.
    script = 'mkdir "$0" && mount -t tmpfs -o size=4k none "$0" && echo > "$0/full" && exec "$@"'
    command = [MODELSTAGE, "serve", bucket.upload(models.llama()), "--state-dir", SHM / "state"]
    command = with_own_folders([SHM], ["sh", "-c", script, SHM / "state", *command, *engine_flags(port)])
    with Process(command, env=bucket.store.env | env) as server:
        serving(server, port)
        os.kill(running("EngineCore", server.pid)[0], signal.SIGKILL)
        result = server.wait()
    assert result.named("state_dir_unwritable")
    assert (result.code, result.reason) == (1, "vllm_failed"), result


@pytest.mark.slow
def test_plain_vllm_serve_takes_a_staged_directory_and_the_stock_options(bucket, env, tmp_path):
    port = free_port()
    assert modelstage("fetch", bucket.upload(models.llama()), tmp_path, env=bucket.store.env).code == 0
    extra = ["--model-loader-extra-config", json.dumps({"concurrency": 3, "memory_limit": 20_000_000})]
    with Process(
        [BIN / "vllm", "serve", tmp_path, "--load-format", "modelstage", *extra, *engine_flags(port)], env=env
    ) as server:
        serving(server, port)
        assert scrape(port)["load_bytes_total/0"] == models.weight_bytes(models.llama())
        (streaming,) = server.result().named("streaming")
    assert (streaming["clients"], streaming["window"]) == (3, 20_000_000)
