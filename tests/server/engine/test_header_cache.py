"""A pod's processes share one check of the staged files."""

import os
import sys
import zlib

import msgspec
import pytest

from modelstage import ModelstageError, Reason, stage
from modelstage.model.headers import Tensor
from modelstage_vllm.engine.header_cache import open_cached
from testbed.checkpoints import shard_names
from testbed.process import Process

RANK = """
import sys
from pathlib import Path
from modelstage_vllm.engine.header_cache import open_cached

sys.addaudithook(lambda event, args: event == "open" and print("opened", args[0]))
print("tensors", sum(len(read.tensors) for read in open_cached(sys.argv[1], Path(sys.argv[2])).reads()))
"""


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def test_of_eight_ranks_only_one_opens_the_staged_files(model, state):
    outputs = []
    for rank in [Process([sys.executable, "-c", RANK, model.staged.path, state]) for _ in range(8)]:
        with rank:
            outputs.append(rank.wait().stdout)
    assert all("tensors 12" in output for output in outputs)
    for name in ("tokenizer.json", shard_names(model.files)[0]):
        assert sum(f"opened {model.staged.path / name}" in output for output in outputs) == 1
    assert open_cached(model.staged.path, state).reads() == model.staged.reads()


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00003.safetensors"])
def test_a_file_that_changes_afterwards_is_refused_even_with_its_old_size_and_date(name, model, state):
    open_cached(model.staged.path, state)
    path = model.staged.path / name
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"32", b"16"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ModelstageError) as caught:
        open_cached(model.staged.path, state)
    assert caught.value.reason is Reason.STAGE_DAMAGED


def test_a_model_that_is_staged_again_is_checked_again(model, state, bucket, other_files):
    open_cached(model.staged.path, state)
    newer = stage(bucket.upload(other_files), model.staged.path)
    checked = open_cached(model.staged.path, state)
    assert (checked.revision, checked.reads()) == (newer.revision, newer.reads())


@pytest.mark.parametrize("junk", [b"", b"\xc1junk", msgspec.msgpack.encode({"format": 2})])
def test_a_state_directory_that_is_damaged_or_unusable_costs_only_time(junk, model, state):
    open_cached(model.staged.path, state)
    (file,) = (state / "checked").iterdir()
    file.write_bytes(junk)
    for place in (state, file):
        assert open_cached(model.staged.path, place).reads() == model.staged.reads()


def test_format_1_is_still_read(model, state):
    """The tensors are a frozen sample. The stamps cannot be: they name this machine's inodes."""
    open_cached(model.staged.path, state)
    (file,) = (state / "checked").iterdir()
    sample = zlib.compress(bytes.fromhex("9195a177a34633329202034018"))
    stamps, first = msgspec.msgpack.decode(file.read_bytes())["stamps"], shard_names(model.files)[0]
    file.write_bytes(msgspec.msgpack.encode({"format": 1, "stamps": stamps, "tensors": {first: sample}}))
    (read,) = open_cached(model.staged.path, state).reads([first])
    assert read.tensors == [Tensor("w", "F32", (2, 3), 64, 24)]
