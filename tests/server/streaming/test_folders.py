"""The real streamer reads a folder's weights where they lie."""

import os
import shutil
import signal

import pytest

from modelstage import ModelstageError, Reason, stage
from modelstage.status.records import read_records
from modelstage_vllm import stream_weights
from testbed.checkpoints import (
    hash_tensors,
    read_files,
    shard_names,
    tensor_hashes,
    write_files,
    write_hub_cache,
)
from tests.server.conftest import TENSOR
from tests.server.streaming.test_process import started


@pytest.fixture
def source(model_files, setenv, tmp_path):
    setenv({"RUNAI_STREAMER_MEMORY_LIMIT": 2 * TENSOR})
    return write_files(model_files, tmp_path / "my model")


@pytest.mark.parametrize("form", ["path", "uri", "staged", "hub cache"])
def test_every_tensor_arrives_is_counted_and_is_never_copied(form, source, model_files, tmp_path, home):
    model = {
        "path": lambda: source,
        "uri": source.as_uri,
        "staged": lambda: stage(source),
        "hub cache": lambda: write_hub_cache(model_files, tmp_path / "models--a--b"),
    }[form]()
    assert hash_tensors(stream_weights(model, state_dir=tmp_path / "state")) == tensor_hashes(model_files)
    (record,) = read_records(tmp_path / "state").values()
    assert record.load.loaded_bytes == record.load.expected_bytes == 12 * TENSOR
    assert sum(map(len, read_files(home).values())) < 20_000
    assert read_files(source) == model_files


def test_changing_a_tensor_does_not_change_its_file(source, model_files):
    for _, tensor in stream_weights(source):
        tensor.zero_()
    assert read_files(source) == model_files


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)


def overwrite_and_hide_it(path, data):
    before = path.stat()
    overwrite(path, data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def truncate(path, data):
    os.truncate(path, len(data) // 2)


def delete(path, _):
    path.unlink()


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize("change", [overwrite, overwrite_and_hide_it, replace, truncate, delete])
def test_a_shard_that_changes_during_the_load_is_noticed(change, number, source, other_files):
    name = shard_names(other_files)[number]
    stream = stream_weights(source, timeout=10)
    next(stream)
    change(source / name, other_files[name])
    with pytest.raises(ModelstageError) as caught:
        list(stream)
    assert (caught.value.reason, caught.value.facts["uri"]) == (
        Reason.SOURCE_CHANGED,
        (source / name).as_uri(),
    )


def test_a_source_that_the_server_has_not_mounted_is_named(source):
    staged = stage(source)
    shutil.rmtree(source)
    with pytest.raises(ModelstageError, match=r"^model_not_found: .*my model/ does not exist. Mount it"):
        list(stream_weights(staged))


def test_a_streamer_that_is_killed_is_replaced(source, model_files):
    first = next(stream := stream_weights(source))
    os.kill(*started("streamer_process"), signal.SIGKILL)
    assert hash_tensors([first, *stream]) == tensor_hashes(model_files)


def test_a_read_that_hangs_is_named(source, setenv):
    setenv({"RUNAI_STREAMER_MEMORY_LIMIT": TENSOR})
    next(stream := stream_weights(source, timeout=1))
    os.kill(*started("streamer_process"), signal.SIGSTOP)
    with pytest.raises(ModelstageError, match=r"^store_stalled: Reads of .*00001-of.* hang"):
        list(stream)
