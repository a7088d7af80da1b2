"""Each way to start a server goes on from the node cache while the store is unreachable."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.status.progress import Progress
from modelstage_vllm import engine_args, stream_weights
from modelstage_vllm.engine.prepare import confirm_source
from modelstage_vllm.ray.plan import make_plan
from testbed import faults, models
from testbed.checkpoints import checkpoint, hash_tensors, shard, small_files, tensor_hashes
from testbed.engine import START_TIMEOUT, complete, engine_environment, engine_flags
from testbed.evidence import digest, sealed
from testbed.process import MODELSTAGE, free_port, modelstage, start_modelstage, wait_for_http
from tests.fetcher.caching import fill_cache, piece_files
from tests.server.serve.launching import launched, loader_options
from tests.support import accounts
from tests.support.pod import scrape

MODEL = sealed(checkpoint())
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}


@pytest.fixture
def cache(tmp_path, relay, setenv):
    setenv(relay.env)
    return {"node_cache": tmp_path / "cache", "node_cache_size": "1Gi"}


@pytest.fixture
def staged(bucket, cache, tmp_path):
    return fill_cache(cache["node_cache"], stage(bucket.upload(MODEL), tmp_path / "first", **cache))


def restart(staged, **options):
    """Whether it reports an outage."""
    progress = Progress()
    proof = prove(staged, Policy())
    assert asyncio.run(confirm_source(proof, Options.read(options), progress)) is proof
    return progress.snapshot().outage


def test_a_new_pod_hands_vllm_its_model_and_companions(bucket, relay, cache, staged, tmp_path):
    draft, adapter = bucket.upload(checkpoint(seed=2), "draft"), bucket.upload(ADAPTER, "adapter")
    theirs = {"speculative_config": {"model": draft}, "lora_modules": {"a": adapter}}
    for version in (1, 2):
        tokenizer = bucket.upload(small_files(version=version), "tokenizer")
        first = engine_args(staged.manifest.source, tokenizer=tokenizer, **theirs, **cache)
    fill_cache(cache["node_cache"], StagedModel.open(first["speculative_config"]["model"]))
    relay.down()

    command = [MODELSTAGE, "serve", staged.manifest.source, "--expect-revision", staged.revision]
    command += ["--node-cache", cache["node_cache"], "--cache-dir", tmp_path / "new pod"]
    command += [
        "--tokenizer",
        tokenizer,
        "--lora-modules",
        f"a={adapter}",
        "--warm-cache",
        bucket.uri("warm"),
    ]
    command += ["--speculative-config", json.dumps({"model": draft}), "--timeout", 1]
    with launched(command, relay.env | engine_environment()) as (process, arguments, _):
        sources = {event["source"] for event in process.result().named("store_outage")}
    assert sources == {staged.manifest.source, tokenizer, draft, adapter}
    assert StagedModel.open(arguments[0]).revision == staged.revision
    assert loader_options(arguments)["node_cache"] == str(cache["node_cache"])
    found = Path(arguments[arguments.index("--tokenizer") + 1])
    assert found.is_relative_to(tmp_path / "new pod")
    assert StagedModel.open(found).revision == StagedModel.open(first["tokenizer"]).revision


def test_a_restarted_server_goes_on_beside_a_store_that_never_answers(relay, cache, staged):
    assert not restart(staged, **cache)
    relay.inject(faults.stall(0))
    assert restart(staged, timeout=600, **cache)


@pytest.mark.slow
def test_with_a_part_of_the_weights_it_leaves_the_verdict_to_the_ranks(relay, cache, staged):
    relay.down()
    piece_files(cache["node_cache"], staged)[0].unlink()
    assert not restart(staged, timeout=0.1, **cache)
    with pytest.raises(ModelstageError, match=r"^store_"):
        list(stream_weights(staged.path, timeout=0.1, **cache))
    shutil.rmtree(cache["node_cache"])
    with pytest.raises(ModelstageError, match=r"^store_"):
        restart(staged, timeout=0.1, **cache)


def test_a_restarted_server_whose_keys_are_refused_fails(minio, cache, staged, setenv):
    user = accounts.create_user(minio)
    accounts.revoke(minio, user)
    setenv(user.env)
    with pytest.raises(ModelstageError, match=r"^credentials_rejected"):
        restart(staged, **cache)


def test_a_stream_fills_the_cache_from_which_the_next_pod_streams(bucket, relay, cache, tmp_path):
    uri = bucket.upload(MODEL)
    assert hash_tensors(stream_weights(uri, **cache)) == tensor_hashes(MODEL)
    relay.down()
    again = {"cache_dir": tmp_path / "new pod", "expect_digest": digest(MODEL), "timeout": 1}
    assert hash_tensors(stream_weights(uri, **again, **cache)) == tensor_hashes(MODEL)


@pytest.mark.engine
@pytest.mark.slow
def test_an_engine_answers_the_same_from_what_prefetch_left(bucket, relay, cache, engine_env, tmp_path):
    uri, env = bucket.upload(models.llama()), relay.env | engine_env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    flags = ["--node-cache", cache["node_cache"], "--node-cache-size", "1Gi"]

    def answer(*more):
        port, status = free_port(), free_port()
        ours = ["--listen", f"127.0.0.1:{status}", "--cache-dir", tmp_path / str(port), *more]
        with start_modelstage("serve", uri, *ours, *engine_flags(port), env=env) as server:
            wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
            return complete(port, "The capital of France is"), scrape(status)["started_in_outage"]

    expected, _ = answer()
    revision = json.loads(modelstage("prefetch", uri, *flags, env=env).stdout)["revision"]
    relay.down()
    assert answer(*flags, "--expect-revision", revision) == (expected, 1)


def test_a_ray_node_stages_the_applications_revision(relay, cache, staged, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    plan = make_plan(staged.manifest.source, cache | {"node_cache": "cache"}, None)
    for_loader = plan.engine_kwargs["model_loader_extra_config"]["modelstage"]
    assert (for_loader["node_cache"], for_loader["node_cache_size"]) == (
        str(tmp_path / "cache"),
        str(1 << 30),
    )
    (pin,) = plan.pins
    shutil.rmtree(pin.path)
    relay.down()
    asyncio.run(pin.stage())
    assert StagedModel.open(pin.path).manifest == staged.manifest
