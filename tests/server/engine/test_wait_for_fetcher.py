"""Whether a path is waited for, where it is less plain than in tests/server/serve/test_folders.py."""

import threading

import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage_vllm import engine_args
from testbed.checkpoints import checkpoint, small_files, write_files


@pytest.fixture
def source(tmp_path):
    return write_files(checkpoint(), tmp_path / "source")


def test_a_destination_that_already_has_some_small_files_is_still_waited_for(source, tmp_path):
    dest = write_files(small_files(), tmp_path / "dest")
    threading.Timer(1, stage, [source, dest]).start()
    assert engine_args(dest)["model"] == str(dest)


def test_a_model_that_a_fetcher_once_refused_to_overwrite_is_served(source, tmp_path):
    full = write_files(checkpoint(seed=1), tmp_path / "full")
    with pytest.raises(ModelstageError, match=r"^destination_conflict"):
        stage(source, full)
    assert StagedModel.open(engine_args(full, timeout=5)["model"]).manifest.source == full.as_uri()


def test_a_model_that_is_copied_in_during_the_wait_is_not_taken_and_the_failure_says_so(tmp_path):
    threading.Timer(1, write_files, [checkpoint(), tmp_path / "late"]).start()
    with pytest.raises(ModelstageError, match=r"^not_staged: Weights have appeared"):
        engine_args(tmp_path / "late", timeout=3)
