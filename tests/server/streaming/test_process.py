"""A stream keeps to its memory and its open files, and leaves the environment alone."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save

from modelstage import stage
from modelstage.stores.s3.settings import Profile
from modelstage.system.sizes import KIB, MIB
from modelstage_vllm.streaming.runai import native_variables
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.stream import stream_model
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, small_files, tensor_hashes, write_files
from testbed.process import ROOT, Process, wait_until
from testbed.tls import Authority
from tests.support import accounts

ON_MANY_CORES = """
import resource, runpy
from modelstage_vllm.streaming import tuning
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
tuning.usable_cores = lambda: 32
runpy.run_module("tests.server.streaming.load", run_name="__main__")
"""


@pytest.mark.parametrize("kept_bytes", [4 * KIB, 100 * KIB, 900 * KIB])
def test_a_small_tensor_that_is_kept_holds_no_memory_but_its_own(kept_bytes, tmp_path):
    tensors = {
        f"{layer}.{name}": torch.zeros(size, dtype=torch.uint8)
        for layer in range(4)
        for name, size in [("large", 5 * MIB), ("norm", kept_bytes)]
    }
    staged = stage(write_files(small_files() | {"model.safetensors": save(tensors)}, tmp_path))
    for name, tensor in stream_model(staged):
        storage = tensor.untyped_storage()
        # Only torch's own memory can be resized. The rest is a view of one of the streamer's slots.
        assert (storage.resizable() and storage.nbytes() == tensor.nbytes) == name.endswith("norm")


@pytest.mark.slow
def test_many_cores_load_under_a_low_file_limit(bucket, setenv, tmp_path):
    setenv(bucket.store.env)
    staged = stage(bucket.upload(checkpoint(shards=40)), tmp_path)
    command = [sys.executable, "-c", ON_MANY_CORES, staged.path, 10]
    with Process(command, env=bucket.store.env, cwd=ROOT) as process:
        result = process.wait(120)
    assert result.code == 0, result
    assert len(result.stdout.split()) == 160


def test_the_rest_of_the_process_keeps_its_environment_during_a_stream(model, monkeypatch):
    monkeypatch.delenv("RUNAI_STREAMER_MEMORY_LIMIT")
    before = dict(os.environ)
    for _ in stream_model(model.staged):
        assert dict(os.environ) == before


def test_looking_up_credentials_leaves_the_streamer_its_variables(setenv):
    setenv({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"})
    with native_variables({"AWS_ENDPOINT_URL": "http://127.0.0.1:2"}):
        Profile()
        assert subprocess.check_output(["printenv", "AWS_ENDPOINT_URL"]) == b"http://127.0.0.1:2\n"


def test_a_credential_helper_that_runs_during_a_read_can_use_the_certificates(
    minio, model, relay, home, setenv, monkeypatch, tmp_path
):
    def hand_out(user):
        answer = {"Version": 1, "AccessKeyId": user.access_key, "SecretAccessKey": user.secret_key}
        (home / "answer").write_text(json.dumps(answer))

    def rotate_during_the_read():
        hand_out(second)
        accounts.revoke(minio, first)
        wait_until(lambda: any(request.access_key == second.access_key for request in relay.requests), 30)

    first, second = accounts.create_user(minio), accounts.create_user(minio)
    helper = f'grep -q CERTIFICATE "$AWS_CA_BUNDLE" && cat {home}/answer'
    config = f"[default]\ncredential_process = sh {home}/helper.sh\n"
    write_files({"helper.sh": helper.encode(), ".aws/config": config.encode()}, home)
    hand_out(first)
    relay.use_tls(Authority(tmp_path).issue())
    setenv(relay.env)
    staged = stage(model.uri, tmp_path / "tls")
    for name in minio.credentials.env:
        monkeypatch.delenv(name, raising=False)
    setenv({"RUNAI_STREAMER_S3_REQUEST_TIMEOUT_MS": 60_000})  # So that the streamer outlasts the helper.
    relay.inject(faults.call(rotate_during_the_read), when=faults.from_streamer, times=1)
    assert hash_tensors(stream_model(staged, StreamSettings(timeout=8))) == tensor_hashes(model.files)


@pytest.mark.slow
def test_each_rank_of_a_collective_gets_a_whole_ring(model_files, bucket, setenv, tmp_path):
    setenv(bucket.store.env)
    staged = stage(bucket.upload(model_files), tmp_path / "model")
    env = bucket.store.env | {"RUNAI_STREAMER_DIST": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def start(rank):
        module = [sys.executable, "-m", "tests.server.streaming.collective"]
        return Process([*module, staged.path, rank, tmp_path / "meeting"], env=env, cwd=ROOT)

    with start(0) as first, start(1) as second:
        results = [first.wait(180), second.wait(180)]
    for result in results:
        assert json.loads(result.stdout.splitlines()[-1]) == tensor_hashes(model_files), result
    ring = re.search(r"is a node total: 2 rank\(s\) on this node -> ([\d.]+) MiB", results[0].stderr)
    assert float(ring[1]) >= 256, results[0]
