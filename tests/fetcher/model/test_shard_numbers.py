"""A model that lacks a shard is refused, and one whose names only count wrongly is not."""

import json

import pytest

from testbed.checkpoints import INDEX, checkpoint, shard, shard_names, small_files, to_json, write_files
from testbed.process import modelstage
from tests.fetcher.model.planning import decide, refusal, without

MODEL = checkpoint()
FIRST, SECOND, THIRD = SHARDS = shard_names(MODEL)


def numbered(numbers, count, name="model-{:05}-of-{:05}.safetensors"):
    paths = [name.format(number, count) for number in numbers]
    return {path: shard([f"model.layers.{layer}.weight"]) for layer, path in enumerate(paths)}


def indexed(shards, **metadata):
    weight_map = {f"model.layers.{layer}.weight": path for layer, path in enumerate(shards)}
    return shards | {INDEX: to_json({"metadata": metadata, "weight_map": weight_map})}


def omitting(path):
    index = json.loads(MODEL[INDEX])
    index["weight_map"] = {name: home for name, home in index["weight_map"].items() if home != path}
    return MODEL | {INDEX: to_json(index)}


@pytest.mark.parametrize(
    ("shards", "gap"),
    [
        (numbered([1, 3], 3), 2),
        (numbered([2, 3], 3), 1),
        (numbered([1, 2], 3), 3),
        (numbered([0, 2], 2), 1),
        (numbered([0, 1], 3), 2),
        (numbered([1], 10**30), 2),
        (numbered([1, 3], 3, "model-{}-of-{}.fp16.safetensors"), 2),
        (numbered([1, 3], 3, "part_{}_of_{}.safetensors"), 2),
        (numbered([1, 3], 3) | {"head.safetensors": shard(["head"])}, 2),
    ],
)
def test_without_an_index_a_number_that_is_not_there_is_named(shards, gap):
    assert f"number {gap} is not" in refusal("shard_missing", small_files() | shards)


@pytest.mark.parametrize("numbers", [[0, 1], [1, 2]])
def test_the_layers_show_that_a_set_from_0_to_n_lacks_an_end(numbers):
    assert "layer 2" in refusal("shard_missing", small_files(num_hidden_layers=3) | numbered(numbers, 2))


@pytest.mark.parametrize(
    "shards",
    [numbered([1, 2, 3], 3), numbered([0, 1, 2], 3), numbered([0, 1, 2], 2)],
    ids=["from 1", "from 0", "gpt-oss"],
)
@pytest.mark.parametrize("index", [indexed, dict])
def test_a_whole_set_stages_however_it_counts(shards, index):
    plan = decide(small_files(num_hidden_layers=3) | index(shards))
    assert (plan.shards.keys(), plan.warnings) == (shards.keys(), [])


@pytest.mark.parametrize(
    ("total_size", "config"),
    [
        (8192, {}),
        (None, {}),
        (8192 * 2, {}),
        (8192 + 1024, {"num_nextn_predict_layers": 1}),
        (8192 + 1024, {"num_mtp_modules": 3}),
    ],
    ids=["right total", "no total", "total before quantization", "total with a draft", "MiniMax-M2"],
)
@pytest.mark.parametrize("numbers", [range(8), [1, 2, 3, 4, 6, 7, 8, 9]], ids=["short", "gap"])
def test_a_whole_indexed_model_stages_though_its_names_count_more(numbers, total_size, config):
    files = small_files(num_hidden_layers=8, **config) | indexed(numbered(numbers, 9), total_size=total_size)
    assert len(decide(files).shards) == 8


@pytest.mark.parametrize("path", SHARDS)
def test_an_index_that_omits_one_of_its_shards_is_refused_whether_that_is_there_or_not(path):
    message = refusal("index_stale", omitting(path))
    assert all(fact in message for fact in ("is incomplete", path, "--ignore-index"))
    assert list(decide(omitting(path), ignore_index=True).shards) == SHARDS
    assert "only 2 of 3" in refusal("shard_missing", without(omitting(path), path))
    assert path in refusal("shard_corrupt", omitting(path) | {path: MODEL[path][:-1]})


def test_the_config_shows_that_an_index_omits_the_last_layers():
    files = small_files(text_config={"num_hidden_layers": 3}) | indexed(numbered([1, 2], 3))
    assert "no shard has layer 2" in refusal("shard_missing", files)


def test_an_index_may_omit_the_shard_of_a_draft():
    files = small_files() | indexed(numbered([1, 2], 3)) | {THIRD: shard(["mtp.fc.weight"])}
    assert list(decide(files).shards) == [FIRST, SECOND]


@pytest.mark.parametrize("command", ["check", "fetch", "seal", "push"])
def test_every_command_refuses_a_gap_and_writes_nothing(bucket, tmp_path, dest, command):
    source = write_files(without(MODEL, INDEX, SECOND), tmp_path / "source")
    target = {"fetch": [dest], "push": [f"s3://{bucket.name}/pushed"]}.get(command, [])
    result = modelstage(command, source, *target, env=bucket.store.env)
    assert result.code == 4, result
    assert "only 2 of 3 shards" in result.stdout + result.stderr
    assert not list(tmp_path.rglob("modelstage*.json"))
