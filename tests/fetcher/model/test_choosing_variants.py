"""The same weights in another precision are skipped where the plain ones are there."""

import json

import pytest

from testbed.checkpoints import INDEX, checkpoint, shard, shard_names, small_files, to_json
from tests.fetcher.model.planning import decide, refusal

SINGLE = small_files() | {"model.safetensors": shard("abcd")}
SHARDED = checkpoint()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"
SPELLINGS = [
    "model.fp32-00001-of-00002.safetensors model.fp32-00002-of-00002.safetensors "
    "model.safetensors.index.fp32.json",
    "model-00001-of-00002.fp16.safetensors model-00002-of-00002.fp16.safetensors "
    "model.safetensors.fp16.index.json",
    "model.non_ema-00001-of-00002.safetensors model.non_ema-00002-of-00002.safetensors",
    "model.bf16.safetensors model.bf16.safetensors.index.json",
    "model.8bit.safetensors",
]


def variant(spelling, names):
    shards = [path for path in spelling.split() if path.endswith(".safetensors")]
    indexes = dict.fromkeys(spelling.split(), b"{}")
    return indexes | {path: shard([*names[n :: len(shards)], f"scale{n}"]) for n, path in enumerate(shards)}


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda text: text.split()[0])
@pytest.mark.parametrize("plain", [SINGLE, SHARDED], ids=["no index", "index"])
def test_the_plain_set_is_taken(plain, spelling):
    extra = variant(spelling, list(json.loads(plain[INDEX])["weight_map"] if INDEX in plain else "abcd"))
    plan = decide(plain | extra)
    assert (list(plan.shards), plan.objects.keys(), plan.warnings) == (shard_names(plain), plain.keys(), [])
    assert plan.skipped == dict.fromkeys(extra, "another variant of the weights")


@pytest.mark.parametrize("data", [LFS, shard("abcd")[:-1], shard("a")], ids=["pointer", "cut", "partial"])
def test_a_broken_variant_does_not_matter(data):
    assert decide(SINGLE | {"model.fp16.safetensors": data}).revision == decide(SINGLE).revision


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda text: text.split()[0])
def test_a_variant_that_is_alone_is_the_model(spelling):
    files = small_files() | variant(spelling, "abcd")
    plan = decide(files)
    assert (list(plan.shards), plan.objects.keys()) == (shard_names(files), files.keys())


def test_a_variant_that_the_index_names_is_the_model():
    index = {INDEX: to_json({"weight_map": dict.fromkeys("abcd", "model.fp16.safetensors")})}
    plan = decide(SINGLE | index | {"model.fp16.safetensors": shard("abcd")})
    assert list(plan.shards) == ["model.fp16.safetensors"]


@pytest.mark.parametrize("path", ["model.vision.safetensors", "model.fp8.safetensors"])
def test_a_file_of_other_tensors_is_no_variant_whatever_its_name(path):
    assert path in decide(SINGLE | {path: shard("xy")}).shards
    assert path in decide(SHARDED | {path: shard("xy")}).files


def test_what_may_be_a_part_is_never_dropped_in_silence():
    refusal("shard_corrupt", SINGLE | {"model.vision.safetensors": shard("xy")[:-1]})
    refusal("duplicate_tensor", SINGLE | {"model.mtp.safetensors": shard("axy")})
    head = shard([next(iter(json.loads(SHARDED[INDEX])["weight_map"])), "x", "y"])
    assert "model.fp8_mtp.safetensors" in decide(SHARDED | {"model.fp8_mtp.safetensors": head}).files


def test_a_variant_can_be_chosen_or_brought_back():
    files = SINGLE | {"model.fp16.safetensors": shard("abcd")}
    assert list(decide(files, exclude=("model.safetensors",)).shards) == ["model.fp16.safetensors"]
    assert "model.fp16.safetensors" in decide(files, include=("*.fp16.*",)).files
