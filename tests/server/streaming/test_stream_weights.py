"""`stream_weights`, into each device that is present. It takes only torch and the streamer."""

import json
import sys

import pytest
import torch
from safetensors.torch import save

from modelstage import ModelstageError, Reason, stage
from modelstage.status.records import read_records
from modelstage_vllm import stream_weights
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, shard, small_files, tensor_hashes, to_json
from testbed.devices import gpus
from testbed.pieces import fill_head_start
from testbed.process import run
from tests.support.docs import example

PLACES = [
    {"device": "cpu"},
    *({"device": gpu, "device_ring": ring} for gpu in gpus() for ring in (False, True)),
]
everywhere = pytest.mark.parametrize("place", PLACES, ids=lambda place: "-".join(map(str, place.values())))


@everywhere
def test_a_uri_and_a_staged_directory_give_tensors_that_can_be_kept(place, model):
    for source in (model.uri, model.staged.path, model.staged):
        kept = list(stream_weights(source, **place))
        assert hash_tensors(kept) == tensor_hashes(model.files)
        assert {str(tensor.device) for _, tensor in kept} == {place["device"]}


@everywhere
@pytest.mark.parametrize("buffered", ["none", "all", "every other piece"])
def test_many_small_tensors_of_mixed_types_take_few_requests(
    place, buffered, bucket, relay, setenv, tmp_path
):
    generator, dtypes = (
        torch.Generator().manual_seed(0),
        (torch.uint8, torch.bfloat16, torch.float32, torch.int64),
    )
    noise = torch.randint(0, 255, (6000, 4096), dtype=torch.uint8, generator=generator)
    tensors = {
        f"t{n}": row[: 8 * (n % 513)].clone().view(dtypes[n % 4]) for n, row in enumerate(noise) if n % 513
    }
    tensors |= {"empty": torch.zeros(0, 2), "odd": noise[0, :3].clone()}
    files = small_files() | {"model.safetensors": save(tensors)}
    setenv(relay.env)
    staged = stage(bucket.upload(files), tmp_path / "model")
    keep = {"none": lambda n: False, "all": lambda n: True, "every other piece": lambda n: n % 2 == 0}[
        buffered
    ]
    buffer = fill_head_start(tmp_path / "buffer/head-start", staged, files, keep)

    found = dict(stream_weights(staged, head_start_dir=buffer.parent, **place))
    assert save({name: tensor.cpu().clone() for name, tensor in found.items()}) == files["model.safetensors"]
    requests = sum(map(faults.from_streamer, relay.requests))
    assert requests == 0 if buffered == "all" else 0 < requests < 10


@everywhere
def test_a_stream_resumes_on_the_device(place, model, relay, tmp_path):
    relay.inject(
        faults.error(403, "AccessDenied"),
        when=lambda r: faults.from_streamer(r) and "2-of" in r.path,
        times=1,
    )
    tensors = stream_weights(model.staged, state_dir=tmp_path / "state", **place)
    assert hash_tensors(tensors) == tensor_hashes(model.files)
    (record,) = read_records(tmp_path / "state").values()
    assert (record.retries, record.load.loaded_bytes) == ({"stream_failed": 1}, model.size)


def test_tensors_outlive_their_pieces_and_a_write_changes_no_piece(model, tmp_path):
    cache = {"node_cache": tmp_path / "cache", "node_cache_size": "1Gi"}
    for _ in range(2):
        for _, tensor in stream_weights(model.staged, **cache):
            tensor.zero_()
    kept = list(stream_weights(model.staged, **cache))
    for piece in (pieces := list(tmp_path.glob("cache/*/*/*.piece"))):
        piece.write_bytes(b"")
    assert len(pieces) == len(kept)
    assert hash_tensors(kept) == tensor_hashes(model.files)


def test_a_piece_that_is_too_short_is_streamed_instead(model, tmp_path):
    for piece in fill_head_start(tmp_path / "buffer/head-start", model.staged, model.files).iterdir():
        piece.write_bytes(piece.read_bytes()[:-1])
    assert hash_tensors(stream_weights(model.staged, head_start_dir=tmp_path / "buffer")) == tensor_hashes(
        model.files
    )


@pytest.mark.parametrize("window", [-1, 0, 3000])
def test_any_memory_limit_gives_a_window_that_works(window, bucket, setenv):
    setenv(bucket.store.env | {"RUNAI_STREAMER_MEMORY_LIMIT": window})
    assert hash_tensors(stream_weights(bucket.upload(checkpoint()))) == tensor_hashes(checkpoint())


def test_what_cannot_be_streamed_is_refused_by_the_call(model, bucket, tmp_path):
    def refusal(source, **options):
        with pytest.raises(ModelstageError) as caught:
            stream_weights(source, **options)
        return caught.value.reason

    parts = {f"model-rank-{rank}-part-0.safetensors": shard(["w"]) for rank in (0, 1)}
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}
    assert refusal(bucket.uri("absent")) is Reason.MODEL_NOT_FOUND
    assert refusal(tmp_path / "absent") is Reason.MODEL_NOT_FOUND
    assert refusal(model.staged, expect_revision="0" * 8) is Reason.REVISION_MISMATCH
    assert refusal(bucket.upload(small_files() | parts, "parts")) is Reason.WRONG_KIND
    assert refusal(bucket.upload(adapter, "adapter")) is Reason.WRONG_KIND
    for options in ({"device": "cuda:99"}, {"device": "gpu"}, {"time_out": 5}):
        assert refusal(model.uri, **options) is Reason.BAD_SETTING


def test_a_shard_that_changes_fails_the_streams_end(model, bucket, other_files):
    tensors = stream_weights(model.uri)
    next(tensors)
    bucket.upload(other_files)
    with pytest.raises(ModelstageError, match="source_changed"):
        list(tensors)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_second_stream_in_one_thread_can_run_beside_the_first(has_state, model, tmp_path):
    options = {"state_dir": tmp_path / "state"} if has_state else {}
    first = stream_weights(model.staged, **options)
    begun = next(first)
    assert hash_tensors(stream_weights(model.staged, **options)) == tensor_hashes(model.files)
    assert hash_tensors([begun, *first]) == tensor_hashes(model.files)


def test_the_manuals_example_runs_where_vllm_cannot_be_imported(model, bucket):
    script = example("python.md", "weights.py").replace("s3://models/llama", model.uri)
    result = run([sys.executable, "-c", f"import sys; sys.modules['vllm'] = None\n{script}"], env=model.env)
    assert (result.code, len(result.stdout.splitlines())) == (0, 12), result


def test_a_tensor_that_only_the_index_has_is_refused_unless_the_index_is_ignored(bucket, setenv):
    setenv(bucket.store.env)
    files, path = checkpoint(), "model.safetensors.index.json"
    names = json.loads(files[path])["weight_map"]
    uri = bucket.upload(files | {path: to_json({"weight_map": names | {"lost": min(names.values())}})})
    with pytest.raises(ModelstageError, match=r"names lost, .*ignore_index") as refusal:
        stream_weights(uri)
    assert refusal.value.reason is Reason.WEIGHTS_INCOMPLETE
    assert hash_tensors(stream_weights(uri, ignore_index=True)) == tensor_hashes(files)
