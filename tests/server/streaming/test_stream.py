"""The ordinary load: the right tensors, from the manifest's connection, with progress."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import save

from modelstage import ModelstageError, Reason, stage
from modelstage.status.progress import Progress
from modelstage.streaming.tensors import Destination
from testbed import faults
from testbed.checkpoints import (
    checkpoint,
    hash_tensors,
    read_files,
    shard,
    shard_names,
    small_files,
    tensor_hashes,
    write_files,
)
from tests.server.streaming.load import stream_model


@pytest.mark.parametrize("name", ["moto", "minio", "seaweedfs"])
def test_every_tensor_arrives_and_no_weight_touches_the_disk(name, request, setenv, tmp_path, model_files):
    store = request.getfixturevalue(name)
    setenv(store.env)
    staged = stage(store.bucket().upload(model_files), tmp_path)
    assert hash_tensors(stream_model(staged)) == tensor_hashes(model_files)
    assert sum(map(len, read_files(tmp_path).values())) < 20_000


def test_the_loader_reads_each_byte_once_and_never_lists(model, relay):
    hash_tensors(stream_model(model.staged))
    assert relay.bytes_sent(faults.from_streamer) == model.size
    assert not any(map(faults.is_listing, relay.requests))


def test_the_manifest_decides_the_connection_and_the_environment_stays(model, setenv):
    closed = "http://127.0.0.1:1"
    setenv(dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "RUNAI_STREAMER_S3_ENDPOINT"], closed))
    setenv({"AWS_DEFAULT_REGION": "eu-north-1", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "1"})
    before = dict(os.environ)
    assert hash_tensors(stream_model(model.staged)) == tensor_hashes(model.files)
    assert dict(os.environ) == before


def test_progress_counts_delivered_bytes(model):
    progress = Progress()
    seen = [progress.snapshot().load.loaded_bytes for _ in stream_model(model.staged, progress=progress)]
    assert seen == [model.size * n // 12 for n in range(12)]
    load = progress.snapshot().load
    assert (load.loaded_bytes, load.expected_bytes, load.active) == (model.size, model.size, False)
    assert load.seconds > 0


@pytest.mark.parametrize("destination", [None, Destination(torch.device("cpu"))], ids=["views", "copies"])
def test_every_dtype_and_shape_equals_the_librarys(destination, bucket, setenv, tmp_path):
    noise = torch.randint(0, 255, (4, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.int8, torch.float64)
    tensors = {str(dtype): noise.clone().view(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "mask": noise > 9}
    setenv(bucket.store.env)
    staged = stage(bucket.upload(small_files() | {"model.safetensors": save(tensors)}), tmp_path)
    found = {name: t.clone() for name, t in stream_model(staged, destination=destination)}
    assert save(found) == save(tensors)


def test_a_tensor_at_an_odd_offset_is_usable(bucket, setenv, tmp_path):
    entries = {
        "byte": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "odd": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
    }
    header = json.dumps(entries).encode().ljust(256)
    content = struct.pack("<Q", len(header)) + header + struct.pack("<Bff", 7, 1.5, -2.0)
    setenv(bucket.store.env)
    staged = stage(bucket.upload(small_files() | {"model.safetensors": content}), tmp_path)
    assert {name: t.tolist() for name, t in stream_model(staged)} == {"byte": [7], "odd": [1.5, -2.0]}


def test_leftover_shards_are_never_streamed(bucket, setenv, tmp_path):
    files = checkpoint()
    stale = shard(tensor_hashes(files), seed=9)
    setenv(bucket.store.env)
    staged = stage(bucket.upload(files | {"a-old.safetensors": stale, "z-old.safetensors": stale}), tmp_path)
    assert hash_tensors(stream_model(staged)) == tensor_hashes(files)


def test_a_header_that_changed_on_the_volume_is_refused(model):
    path = model.staged.path / shard_names(model.files)[1]
    path.write_bytes(path.read_bytes().replace(b"F32", b"I32"))
    with pytest.raises(ModelstageError) as caught:
        next(stream_model(model.staged))
    assert caught.value.reason is Reason.STAGE_DAMAGED


def test_a_stream_walks_the_credential_chain_once(model, bucket, home, monkeypatch):
    keys = bucket.store.credentials
    answer = json.dumps({"Version": 1, "AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key})
    write_files({"helper.sh": f"echo >>{home}/calls; echo '{answer}'".encode()}, home)
    write_files({".aws/config": f"[default]\ncredential_process = sh {home}/helper.sh\n".encode()}, home)
    for name in keys.env:
        monkeypatch.delenv(name, raising=False)
    assert hash_tensors(stream_model(model.staged)) == tensor_hashes(model.files)
    assert (home / "calls").read_text() == "\n"


def test_a_dtype_that_torch_cannot_hold_is_named_before_any_read(bucket, relay, setenv, tmp_path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    setenv(relay.env)
    staged = stage(
        bucket.upload(
            small_files() | {"model.safetensors": struct.pack("<Q", len(header)) + header + b"abc"}
        ),
        tmp_path,
    )
    with pytest.raises(ModelstageError, match=r"^wrong_kind: torch .* cannot hold 'w'"):
        next(stream_model(staged))
    assert not any(map(faults.from_streamer, relay.requests))


def test_four_bit_floats_equal_the_librarys(tmp_path):
    packed = torch.arange(8, dtype=torch.uint8).view(2, 4).view(torch.float4_e2m1fn_x2)
    staged = stage(write_files(small_files() | {"model.safetensors": save({"w": packed})}, tmp_path))
    assert save({name: t.clone() for name, t in stream_model(staged)}) == save({"w": packed})


def test_a_shard_of_only_empty_tensors_and_a_rank_with_nothing_to_read_both_finish(tmp_path):
    shards = {
        "a.safetensors": save({"none": torch.zeros(0, 2)}),
        "b.safetensors": save({"one": torch.ones(1)}),
    }
    staged = stage(write_files(small_files() | shards, tmp_path))
    assert {name: list(t.shape) for name, t in stream_model(staged)} == {"none": [0, 2], "one": [1]}
    assert list(stream_model(staged, progress := Progress(), wanted=lambda _: False)) == []
    assert "warming" in progress.snapshot().phases
