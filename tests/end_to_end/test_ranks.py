"""Two ranks on one node read each byte once, and answer as one rank does."""

import json

import pytest

from modelstage.status.records import read_records
from testbed import faults, models
from testbed.checkpoints import INDEX, read_files, shard_names
from testbed.engine import START_TIMEOUT, engine_environment, engine_flags, pipeline_flags
from testbed.evidence import sealed
from testbed.process import free_port, start_modelstage, wait_for_http, wait_until
from testbed.procfs import descendants
from tests.support.pod import memory_volume, scrape
from tests.support.readers import reading_processes, window_bytes

pytestmark = pytest.mark.engine

DISTRIBUTED = ["--model-loader-extra-config", json.dumps({"distributed": True})]


@pytest.fixture
def env(relay, engine_env):
    return relay.env | engine_env | engine_environment(ranks=2)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["-tp", 2], id="tensor, with head start"),
        pytest.param(["-tp", 2, "--head-start", 0, *DISTRIBUTED], id="distributed", marks=pytest.mark.slow),
        pytest.param(
            ["-dp", 2, "--api-server-count", 1, "--head-start", 0], id="data", marks=pytest.mark.slow
        ),
    ],
)
def test_ranks_share_one_read(flags, bucket, relay, env, one_rank):
    port, size = free_port(), models.weight_bytes(models.llama())
    flags = [*flags, "--dtype", "float32", *engine_flags(port)]
    with (
        memory_volume() as state,
        start_modelstage(
            "serve", bucket.upload(models.llama()), "--state-dir", state, *flags, env=env
        ) as server,
    ):
        wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
        assert one_rank.asked_of(port) == one_rank.tokens
        series = scrape(port)
        wait_until(lambda: not reading_processes(server.pid), process=server, what="the reader's end")
        assert not window_bytes(server.pid, *descendants(server.pid))
        assert len(server.result().named("streaming")) == 1
        loads = [record.load for record in read_records(state).values() if record.load]
    assert {load.rank: load.local_ranks for load in loads} == {"0": 2, "1": 2}
    assert (series["boot_method/fork"], series["boot_fallbacks_total"]) == (1, 0)
    assert series["load_bytes_total/0"] == series["load_bytes_total/1"] == size
    ahead = 0 if "--head-start" in flags else size
    assert series["load_head_start_bytes_total/0"] == series["load_head_start_bytes_total/1"] == ahead
    assert size <= relay.bytes_sent(faults.reads(".safetensors")) < 1.01 * size


@pytest.mark.slow
def test_pipeline_stages_of_one_pod_take_turns_in_a_small_window(bucket, relay, env, one_rank):
    port, size = free_port(), models.weight_bytes(models.llama())
    flags = ["-pp", 2, "--head-start", size // 4, "--dtype", "float32", *pipeline_flags(port)]
    with start_modelstage(
        "serve", bucket.upload(sealed(read_files(models.llama()))), *flags, env=env
    ) as server:
        wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
        assert one_rank.asked_of(port) == one_rank.tokens
        series = scrape(port)
        assert not server.result().named("ranks_left_behind")
    assert series["load_bytes_total/0"] + series["load_bytes_total/1"] == size
    assert size <= relay.bytes_sent(faults.reads(".safetensors")) < 1.01 * size


@pytest.mark.slow
def test_ranks_fill_the_node_cache_and_a_pinned_pod_starts_from_it_in_an_outage(
    bucket, relay, env, one_rank, tmp_path
):
    uri, size = bucket.upload(models.llama()), models.weight_bytes(models.llama())
    cache = ["--node-cache", tmp_path / "cache", "--node-cache-size", "1Gi", "--dtype", "float32"]

    def start(*flags):
        port = free_port()
        flags = [*flags, *cache, "--cache-dir", tmp_path / str(port), *engine_flags(port)]
        with start_modelstage("serve", uri, *flags, env=env) as server:
            wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
            assert one_rank.asked_of(port) == one_rank.tokens
            return scrape(port), server.result().named("staged")[0]["revision"]

    series, revision = start("-tp", 2, "--head-start", 0)
    assert series["load_origin_bytes_total/store/0"] + series["load_origin_bytes_total/store/1"] == size
    assert series["started_in_outage"] == 0
    relay.down()
    series, _ = start("--expect-revision", revision)
    assert (series["load_origin_bytes_total/cache/0"], series["started_in_outage"]) == (size, 1)


def test_a_load_that_fails_ends_every_rank(bucket, relay, env):
    refuse = faults.error(403, "AccessDenied")
    last = faults.reads(shard_names(read_files(models.llama()))[-1])
    # From the streamer's first read on, so that the start gets as far as the load.
    relay.inject(faults.call(lambda: relay.inject(refuse, when=last)), when=faults.from_streamer, times=1)
    relay.inject(refuse, when=lambda request: faults.from_streamer(request) and last(request))
    flags = ["-tp", 2, *engine_flags(free_port())]
    with start_modelstage("serve", bucket.upload(models.llama()), *flags, env=env) as server:
        result = server.wait(START_TIMEOUT)
    assert (result.code, result.reason) == (3, "access_denied"), result
    assert len(result.named("vllm_started")) == 1


@pytest.mark.slow
def test_a_checkpoint_that_is_presharded_for_two_ranks_loads(bucket, relay, env, run_jobs, tmp_path):
    job = {"tensor_parallel_size": 2}
    save = {"do": "save_sharded", "model": models.llama(), "to": tmp_path / "parts", **job}
    (tmp_path / "parts").mkdir()
    saved = run_jobs({"save": save}, **env)["save"]
    assert "value" in saved, saved
    files, parts = read_files(models.llama()), read_files(tmp_path / "parts")
    uri = bucket.upload(
        {p: data for p, data in files.items() if p not in (INDEX, *shard_names(files))} | parts
    )

    load = {"do": "generate", "model": uri, "state_dir": tmp_path / "state", **job}
    assert run_jobs({"load": load}, **env)["load"] == saved
    size = sum(map(len, parts.values()))
    loads = [record.load for record in read_records(tmp_path / "state").values()]
    assert {load.rank: round(load.loaded_bytes / size, 2) for load in loads} == {"0": 0.5, "1": 0.5}
    assert relay.bytes_sent(faults.reads(".safetensors")) < 1.02 * size


@pytest.mark.slow
def test_ranks_know_their_number_and_their_neighbours_in_a_reload(bucket, relay, env, run_jobs, tmp_path):
    job = {"do": "reread", "model": bucket.upload(models.llama()), "state_dir": tmp_path}
    result = run_jobs({"reread": job | {"tensor_parallel_size": 2}}, **env)["reread"]
    size = models.weight_bytes(models.llama())
    assert result == {"value": [size, size]}
    assert 2 * size <= relay.bytes_sent(faults.reads(".safetensors")) < 2.04 * size
    loads = [record.load for record in read_records(tmp_path).values()]
    assert {load.rank: (load.local_ranks, load.loaded_bytes) for load in loads} == dict.fromkeys(
        "01", (2, 2 * size)
    )
