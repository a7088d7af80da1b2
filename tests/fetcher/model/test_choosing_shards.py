"""The index and the headers decide which tensors come from which objects."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage import stage
from testbed.checkpoints import INDEX, checkpoint, shard, shard_names, small_files, to_json
from tests.fetcher.model.planning import decide, raw_shard, refusal, tensors_of, without
from tests.fetcher.outcomes import assert_streams

MODEL = checkpoint()
FIRST, SECOND, THIRD = SHARDS = shard_names(MODEL)
WEIGHT_MAP = json.loads(MODEL[INDEX])["weight_map"]
NAME = next(iter(WEIGHT_MAP))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
MISTRAL = {"consolidated.safetensors": shard(["tok.weight"]), "params.json": b"{}", "tekken.json": b"{}"}


def index(weight_map):
    return {INDEX: to_json({"weight_map": weight_map})}


def test_a_missing_shard_is_named():
    assert SECOND in refusal("shard_missing", without(MODEL, SECOND))
    assert FIRST in refusal("shard_missing", without(MODEL, *SHARDS))


def test_ignoring_the_index_is_offered_only_where_other_shards_could_stand_in():
    assert "--ignore-index" not in refusal("shard_missing", without(MODEL, SECOND))
    merged = without(MODEL, *SHARDS) | {"model.safetensors": shard(list(WEIGHT_MAP))}
    assert "--ignore-index" in refusal("shard_missing", merged)


def test_a_side_file_that_is_an_lfs_pointer_is_refused():
    assert "mtp.safetensors" in refusal("placeholder_file", MODEL | {"mtp.safetensors": LFS})


@pytest.mark.parametrize("target", ["../other/model.safetensors", "/etc/passwd", "s3://other/x", ""])
def test_an_index_cannot_point_outside_the_model(target):
    assert "1 missing" in refusal("shard_missing", MODEL | index(WEIGHT_MAP | {NAME: target}))


def test_a_stale_index_is_named_and_can_be_overridden():
    files = MODEL | index(WEIGHT_MAP | {NAME: THIRD})
    message = refusal("index_stale", files)
    assert all(fact in message for fact in (NAME, THIRD, "--ignore-index"))
    plan = decide(files, ignore_index=True)
    assert (list(plan.shards), plan.skipped) == (SHARDS, {INDEX: "--ignore-index"})


def test_a_tensor_that_no_shard_has_is_left_to_the_loader():
    plan = decide(MODEL | index(WEIGHT_MAP | {"mtp.fc.weight": THIRD}))
    assert list(plan.shards) == SHARDS
    assert "names mtp.fc.weight, which none of its shards has" in plan.warnings[0]


def test_a_side_file_with_a_tensor_that_the_index_misplaces_is_kept():
    files = (
        MODEL | index(WEIGHT_MAP | {"mtp.fc.weight": THIRD}) | {"mtp.safetensors": shard(["mtp.fc.weight"])}
    )
    assert "mtp.safetensors" in decide(files).files


@pytest.mark.parametrize("data", [MODEL[FIRST][:-1], MODEL[FIRST] + b"\n"], ids=["short", "long"])
def test_a_wrong_size_is_named_with_both_sizes(data):
    message = refusal("shard_corrupt", MODEL | {FIRST: data})
    assert f"has {len(data)} bytes, and its header describes {len(MODEL[FIRST])}" in message


@pytest.mark.parametrize("data", [b"", b"1234", MODEL[FIRST][:20], b"<html>404</html>", bytes(4096)], ids=len)
def test_what_is_no_shard_at_all_is_named(data):
    assert FIRST in refusal("shard_corrupt", MODEL | {FIRST: data})


def test_a_model_without_a_tensor_is_named():
    assert "no tensor" in refusal("shard_corrupt", small_files() | {"model.safetensors": raw_shard({})})


def test_auxiliary_weights_are_checked_too():
    path = "2_Dense/model.safetensors"
    assert path in refusal("shard_corrupt", MODEL | {path: shard(["weight"])[:-4]})


@pytest.mark.parametrize(
    "path", [FIRST, INDEX, "tokenizer.json", "tokenizer.model", "2_Dense/model.safetensors"]
)
@pytest.mark.parametrize(
    ("data", "fact"),
    [
        (LFS, "Git LFS pointer"),
        (LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"../../blobs/" + b"a" * 40, "symbolic link"),
    ],
    ids=["lfs", "lfs-crlf", "link"],
)
def test_a_placeholder_in_place_of_any_file_is_named(uri, bucket, refused, path, data, fact):
    bucket.put(f"model/{path}", data)
    message = refused("placeholder_file", uri)
    assert path in message
    assert fact in message


@pytest.mark.parametrize(
    "leftover",
    [
        {"model.safetensors": shard([*WEIGHT_MAP, "old.inv_freq"])},
        {"model-00004-of-00004.safetensors": shard(["model.layers.99.weight"])},
        {"backup.safetensors": MODEL[FIRST]},
        {"partial.safetensors": MODEL[FIRST][:-9]},
    ],
    ids=lambda leftover: next(iter(leftover)),
)
def test_a_leftover_shard_is_ignored_with_a_warning(leftover):
    (path,) = leftover
    plan = decide(MODEL | leftover)
    assert plan.revision == decide(MODEL).revision
    assert plan.skipped == {path: "leftover shard"}
    assert plan.warnings[0].startswith(f"Ignoring {path}")


@pytest.mark.parametrize("names", [["mtp.weight"], ["mtp.weight", NAME]], ids=["own", "also shared"])
def test_a_small_side_file_is_staged_whole(names):
    plan = decide(MODEL | {"mtp.safetensors": shard(names)})
    assert "mtp.safetensors" in plan.files
    assert list(plan.shards) == SHARDS


def test_a_large_side_file_is_kept_for_streaming():
    header = raw_shard({"mtp.weight": {"dtype": "U8", "shape": [1 << 30], "data_offsets": [0, 1 << 30]}})
    plan = decide(MODEL | {"mtp.safetensors": header}, sizes={"mtp.safetensors": len(header) + (1 << 30)})
    assert [path for path, planned in plan.shards.items() if planned.side] == ["mtp.safetensors"]


def test_without_an_index_a_tensor_in_two_files_is_named_with_both():
    message = refusal("duplicate_tensor", without(MODEL, INDEX) | {"model.safetensors": shard([NAME])})
    assert all(fact in message for fact in (NAME, FIRST, "model.safetensors"))


def test_the_streamer_gets_the_copy_that_the_index_chooses(uri, bucket, relay, dest):
    # Names and numbers mean nothing, and a shard may be in a sub-folder.
    files = {"model-7-of-2.safetensors": shard("ab"), "parts/b.safetensors": shard("bc", seed=1)}
    weight_map = {"a": "model-7-of-2.safetensors", "b": "parts/b.safetensors", "c": "parts/b.safetensors"}
    staged = stage(bucket.upload(small_files() | files | index(weight_map), "odd"), dest)
    # Where two files have a tensor, the expected hash is that of the later one.
    assert_streams(staged, {f"{n}.safetensors": data for n, data in enumerate(files.values())}, relay)


def test_mistrals_set_is_preferred_as_in_vllm_and_the_user_can_choose():
    both = MODEL | MISTRAL
    mistral, hf = decide(both), decide(both, weights="hf")
    assert list(mistral.shards) == ["consolidated.safetensors"]
    assert {"params.json", "tekken.json"} <= mistral.files.keys()
    assert mistral.skipped.keys() == {*SHARDS, INDEX}
    assert list(hf.shards) == SHARDS
    assert hf.skipped.keys() == {"consolidated.safetensors", "params.json"}
    assert list(decide(without(both, "params.json")).shards) == SHARDS
    assert "--weights is mistral" in refusal("shard_missing", MODEL, weights="mistral")


def test_mistrals_params_stand_in_for_a_config():
    plan = decide(MISTRAL)
    assert (plan.kind, plan.files.keys(), plan.warnings) == ("model", {"params.json", "tekken.json"}, [])


def test_presharded_files_may_repeat_names_but_need_every_rank():
    parts = {f"model-rank-{r}-part-{p}.safetensors": shard([f"w{p}"]) for r in range(3) for p in range(2)}
    files = without(MODEL, *SHARDS) | parts
    plan = decide(files)
    assert (plan.kind, plan.shards.keys()) == ("presharded", parts.keys())
    assert "2 ranks" in refusal("shard_missing", without(files, *(p for p in parts if "rank-1" in p)))
    assert "rank-1-part-0" in refusal("shard_missing", without(files, "model-rank-1-part-0.safetensors"))
    assert "'w0'" in refusal("duplicate_tensor", files | {"model-rank-0-part-1.safetensors": shard(["w0"])})


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.data())
def test_any_sound_checkpoint_gives_each_indexed_tensor_once_from_its_own_shard(data):
    paths = st.sampled_from([f"{name}.safetensors" for name in ("model", "a", "é b", "x/y", "model-1-of-9")])
    weight_map = data.draw(st.dictionaries(st.sampled_from("abcdefgh"), paths, min_size=1))
    copies = data.draw(st.dictionaries(st.sampled_from(sorted(weight_map)), paths))
    placed = [*weight_map.items(), *copies.items()]
    shards = {path: shard({name for name, home in placed if home == path}) for _, path in placed}
    files = dict(data.draw(st.permutations(sorted((small_files() | shards | index(weight_map)).items()))))

    plan = decide(files)

    due = [(t.name, p) for p, s in plan.shards.items() for t in tensors_of(files[p]) if t.name not in s.skip]
    assert sorted(due) == sorted(weight_map.items())
    assert sorted([*plan.files, *plan.shards, *plan.skipped]) == sorted(files)
    assert plan.revision == decide(dict(sorted(files.items()))).revision
    lost = data.draw(st.sampled_from(sorted(plan.shards)))
    assert lost in refusal("shard_missing", without(files, lost))
    assert lost in refusal("index_stale", files | {lost: shard(["z"])})


def test_an_ignored_index_with_no_shard_beside_it_is_named():
    assert "no shard" in refusal("shard_missing", without(MODEL, *SHARDS), ignore_index=True)


def test_an_unknown_dtype_is_named():
    odd = raw_shard({"w": {"dtype": "F3", "shape": [1], "data_offsets": [0, 1]}}, b"x")
    assert "unknown dtype 'F3'" in refusal("shard_corrupt", small_files() | {"model.safetensors": odd})
