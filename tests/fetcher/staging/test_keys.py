"""From keys to paths: odd names round-trip, and nothing lands outside the destination."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage import ModelstageError, stage
from modelstage.model.paths import check_paths
from testbed.checkpoints import read_files, shard, small_files
from tests.fetcher.outcomes import assert_streams, on_disk, staged_form

ODD = ["a b", "a+b", "100%", "a%20b", "a#b", "a?b=c&d", "модель-模型-é", "it's (v1) [*]", "a\\b"]
PARTS = st.sampled_from(["", ".", "..", "...", "a", "b", "~", "\0", "é" * 127, "é" * 128]) | st.text(
    max_size=2
)


def test_odd_keys_round_trip_through_both_clients(store, uri, bucket, relay, dest):
    files = small_files() | {f"{name}/{name}.txt": name.encode() for name in ODD}
    files |= {f"{name}.safetensors": shard([name], seed=number) for number, name in enumerate(ODD)}
    staged = stage(bucket.upload(files, "/".join(ODD)), dest)
    assert on_disk(dest) == staged_form(files)
    assert_streams(staged, files, relay)


@pytest.mark.parametrize(
    "key", ["../escape", "a/../../escape", "/escape", "a//b", "./a", "..", "n" * 256], ids=len
)
def test_a_key_that_cannot_be_a_file_inside_is_refused(moto, uri, bucket, refused, tmp_path, key):
    bucket.put(f"model/{key}", b"x")
    assert repr(key) in refused("key_unsafe", uri)
    assert read_files(tmp_path) == {}


def test_a_key_that_is_a_file_and_a_folder_is_refused_unless_excluded(moto, uri, bucket, refused, dest):
    bucket.upload({"a": b"x", "a/b": b"x"})
    assert "both a file and the folder" in refused("key_unsafe", uri)
    assert (stage(uri, dest, exclude="a/*").path / "a").read_bytes() == b"x"


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(paths=st.sets(st.lists(PARTS, min_size=1, max_size=3).map("/".join), min_size=1, max_size=3))
def test_keys_are_accepted_exactly_when_each_can_be_its_own_file_inside(tmp_path_factory, paths):
    root = tmp_path_factory.mktemp("keys")

    def can_be_written(path):
        target = f"{root}/{path}"
        if os.path.normpath(target) != target:
            return False
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.close(os.open(target, os.O_CREAT | os.O_EXCL))
        except (OSError, ValueError):
            return False
        return True

    if all(map(can_be_written, paths)):
        check_paths(paths)
        assert read_files(root).keys() == paths
    else:
        with pytest.raises(ModelstageError, match=r"^key_unsafe"):
            check_paths(paths)
