"""The reader that `serve` starts. vLLM is frozen in its imports, and this process plays its rank."""

import contextlib
import json
import os
import signal
from unittest.mock import Mock

import pytest

from modelstage import ModelstageError, StagedModel
from modelstage.proof import prove
from modelstage.status.progress import Progress
from modelstage.system.sizes import GIB, MIB
from modelstage_vllm.engine.setup import read_loader_options
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, shard_names, tensor_hashes, write_files
from testbed.engine import engine_environment
from testbed.evidence import digest, flip_in_transit, reads_byte, sealed, upload_with_crc
from testbed.link import Link
from testbed.process import MODELSTAGE, free_port, modelstage, start_modelstage, wait_until
from testbed.procfs import is_gone
from testbed.signatures import key_pair
from tests.server.serve.launching import launched, loader_options, refused
from tests.support.pod import MemoryLimit, memory_volume, scrape
from tests.support.readers import private_bytes, reading_processes, window_bytes

TENSOR = 2 * MIB
SIZE = 12 * TENSOR
EXTRA = "--model-loader-extra-config"


@pytest.fixture(scope="module")
def files():
    return checkpoint(tensor_bytes=TENSOR)


@pytest.fixture
def booting(relay, setenv):
    """Gives the supervisor, and a function that loads as our loader would and returns its record."""
    setenv(relay.env)

    def load(arguments, files, **more):
        from modelstage.streaming.tensors import stream_tensors

        options, policy, _ = read_loader_options(loader_options(arguments))
        proof = prove(StagedModel.open(arguments[0]), policy.pinned_to(options.expect_revision))
        progress = Progress()
        assert hash_tensors(stream_tensors(proof, None, options, progress, **more)) == tensor_hashes(files)
        return progress.snapshot().load

    @contextlib.contextmanager
    def booting(*arguments, around=list):
        command = around([MODELSTAGE, "serve", *arguments])
        with launched(command, relay.env | engine_environment()) as (server, given, _):
            os.kill(vllm := server.wait_for_event("vllm_started")["pid"], signal.SIGSTOP)
            try:
                yield server, lambda files, **more: load(given, files, **more)
            finally:
                if server.running:
                    os.kill(vllm, signal.SIGKILL)

    return booting


def weights_sent(relay):
    return relay.bytes_sent(faults.reads(".safetensors"))


def filled(server):
    return server.wait_for_event("head_start_filled")["bytes"]


@pytest.mark.parametrize("way", ["plain", "demand", "fetched", "fetched under a demand", "node cache"])
def test_a_rank_takes_the_head_start_and_then_the_reader_ends(way, booting, files, bucket, relay, tmp_path):
    (key, public), (_, other) = (key_pair(tmp_path, name) for name in "ab")
    model, flags = bucket.upload(sealed(files, key) if "demand" in way else files), []
    if "demand" in way:
        flags = ["--signed-by", public, "--signed-by", other, "--expect-digest", digest(files)]
    if "fetched" in way:
        assert modelstage("fetch", model, tmp_path / "model", *flags, env=relay.env).code == 0
        model, flags = tmp_path / "model", []
    if way == "node cache":
        flags = ["--node-cache", tmp_path / "cache", "--node-cache-size", "1Gi"]
    with booting(model, *flags) as (server, load):
        assert filled(server) == SIZE
        started = wait_until(lambda: reading_processes(server.pid), process=server)
        loaded = load(files)
        wait_until(lambda: all(map(is_gone, started)) and not window_bytes(server.pid), process=server)
        assert not server.result().named("head_start_stopped")
    assert (loaded.cache_bytes if way == "node cache" else loaded.head_start_bytes) == SIZE
    assert SIZE <= weights_sent(relay) < 1.01 * SIZE


def test_a_head_start_larger_than_the_window_reaches_a_device_through_the_part_that_is_pinned(
    booting, files, bucket, relay, monkeypatch
):
    import torch

    from modelstage.streaming import memory
    from modelstage.streaming.tensors import Destination

    monkeypatch.setattr(memory, "MappedPieces", unpinned := Mock(wraps=memory.MappedPieces))
    with booting(bucket.upload(files), EXTRA, json.dumps({"memory_limit": 4 * TENSOR})) as (server, load):
        assert filled(server) == SIZE
        loaded = load(files, destination=Destination(torch.device("cpu")))
    assert loaded.head_start_bytes == SIZE <= weights_sent(relay) < 1.01 * SIZE
    assert not unpinned.called


def test_a_rank_that_comes_in_the_midst_of_head_start_has_nothing_read_twice(booting, files, bucket, relay):
    relay.link = Link(15e6)
    with booting(bucket.upload(files), EXTRA, json.dumps({"memory_limit": 2 * TENSOR})) as (server, load):
        wait_until(lambda: weights_sent(relay) > 2 * TENSOR, process=server)
        assert load(files).head_start_bytes > 0
    assert SIZE <= weights_sent(relay) < 1.01 * SIZE


def test_a_shard_that_fails_its_checksum_in_head_start_is_read_again(minio, booting, files, bucket, relay):
    shard = shard_names(files)[1]
    relay.inject(flip_in_transit(MIB), when=reads_byte(shard, MIB), times=1)
    with booting(upload_with_crc(bucket, files, "crc32c")) as (server, load):
        assert filled(server) == load(files).head_start_bytes == SIZE - 4 * TENSOR
        assert [event["reason"] for event in server.result().named("retrying")] == ["content_mismatch"]


@pytest.mark.parametrize("first", ["sidecar", "server"])
def test_only_the_first_of_a_sidecar_and_its_server_reads_ahead(
    first, booting, files, bucket, relay, tmp_path
):
    fetch = ["fetch", bucket.upload(files), tmp_path / "model"]
    with memory_volume() as state, contextlib.ExitStack() as pod:

        def start_sidecar():
            flags = ["--sidecar", "--state-dir", state, "--listen", f"127.0.0.1:{free_port()}"]
            return pod.enter_context(start_modelstage(*fetch, *flags, env=relay.env))

        if first == "sidecar":
            filled(start_sidecar())
        else:
            assert modelstage(*fetch, env=relay.env).code == 0
        server, load = pod.enter_context(booting(tmp_path / "model", "--state-dir", state))
        if first == "server":
            filled(server)
            sidecar = start_sidecar()
            wait_until(lambda: sidecar.result().stdout, process=sidecar, what="the staged model")
            with pytest.raises(TimeoutError):
                sidecar.wait_for_event("head_start", 1)
        assert load(files).head_start_bytes == SIZE
        assert bool(server.result().named("head_start")) == (first == "server")
    assert weights_sent(relay) < 1.01 * SIZE


@pytest.mark.parametrize(
    "sig", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)], ids=["killed", "frozen"]
)
def test_a_reader_that_is_lost_in_the_boot_costs_only_the_head_start(sig, booting, files, bucket):
    port = free_port()
    with booting(bucket.upload(files), "--timeout", 10, "--listen", f"127.0.0.1:{port}") as (server, load):
        wait_until(lambda: scrape(port)["head_start_bytes"] == filled(server) == SIZE, process=server)
        assert SIZE <= scrape(port)["fetch_bytes_total"] < 1.1 * SIZE
        started = reading_processes(server.pid)
        os.kill(started[0], sig)
        assert load(files).head_start_bytes == 0
        server.wait_for_event("head_start_stopped")
        wait_until(lambda: all(map(is_gone, started)) and not window_bytes(server.pid), process=server)
        wait_until(lambda: scrape(port)["head_start_bytes"] == 0, process=server)


@pytest.mark.parametrize(
    ("moment", "sig"),
    [
        ("importing", signal.SIGKILL),
        ("stalled", signal.SIGKILL),
        ("stalled", signal.SIGTERM),
        ("filled", signal.SIGKILL),
    ],
)
def test_the_reader_and_the_streamer_end_with_the_supervisor(moment, sig, booting, files, bucket, relay):
    stall = relay.inject(faults.stall(), when=lambda r: moment == "stalled" and faults.from_streamer(r))
    with booting(bucket.upload(files), "--grace-period", 0.1) as (server, _):
        if moment == "stalled":
            wait_until(lambda: stall.hits, process=server)
        elif moment == "filled":
            filled(server)
        started = wait_until(lambda: reading_processes(server.pid), process=server)
        server.stop(sig)
        wait_until(lambda: all(map(is_gone, started)), 10, what="the reader's end")
        assert "Traceback" not in server.result().stderr


def test_head_start_keeps_to_its_size_and_the_reader_to_the_stock_settings(booting, files, bucket, relay):
    extra = json.dumps({"concurrency": 3, "memory_limit": 2 * TENSOR})
    with booting(bucket.upload(files), "--head-start", SIZE // 2, EXTRA, extra) as (server, load):
        assert filled(server) == SIZE // 2
        assert window_bytes(server.pid) <= 2 * TENSOR
        assert load(files).head_start_bytes == SIZE // 2
    (told,) = server.result().named("streaming")
    assert (told["clients"], told["window"]) == (3, 2 * TENSOR)
    assert weights_sent(relay) < 1.01 * SIZE


@pytest.mark.parametrize(
    "setting", ['"memory_limit": -2', '"memory_limit": "1Gi"', '"concurrency": 0', '"concurrency": "4"']
)
def test_a_setting_that_vllm_would_refuse_after_its_boot_is_refused_before(setting, tmp_path):
    result = modelstage("serve", write_files(checkpoint(), tmp_path), EXTRA, f"{{{setting}}}")
    assert refused(result) == (2, "bad_setting")
    assert setting.split('"')[1] in result.named("failed")[0]["message"]


@pytest.mark.slow
def test_head_start_leaves_vllm_its_memory_and_gives_back_when_it_is_short(booting, bucket):
    files = checkpoint(tensor_bytes=48 * MIB)
    with (
        MemoryLimit(6 * GIB) as limit,
        booting(bucket.upload(files), "--head-start", "1Gi", around=limit.around) as (server, load),
    ):
        before = filled(server)
        assert 128 * MIB < before < 540 * MIB
        taken = private_bytes(reader := reading_processes(server.pid)[0])
        limit.leave_free(16 * MIB)
        server.wait_for_event("head_start_shrinking")
        wait_until(lambda: private_bytes(reader) < taken - 64 * MIB, process=server)
        limit.leave_free(GIB)
        assert 0 < load(files).head_start_bytes < before


def test_a_shard_that_is_gone_is_the_ranks_to_name_and_does_not_end_the_boot(booting, files, bucket, relay):
    last = shard_names(files)[-1]
    relay.inject(faults.first(lambda: bucket.delete(f"model/{last}")), when=faults.from_streamer)
    with booting(bucket.upload(files), EXTRA, json.dumps({"memory_limit": TENSOR})) as (server, load):
        assert last in server.wait_for_event("head_start_stopped")["why"]
        wait_until(lambda: not reading_processes(server.pid), process=server)
        with pytest.raises(ModelstageError, match="source_changed"):
            load(files)
