"""Whether a path is waited for, where it is less plain than in tests/server/serve/test_folders.py."""

import threading
import time

import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage.system.files import try_lock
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


def test_a_fetcher_that_holds_the_directory_is_waited_for_past_the_timeout(source, tmp_path):
    def slow_fetcher():
        with try_lock(dest):
            locked.set()
            time.sleep(2.5)
        stage(source, dest)

    dest, locked = write_files({"notes.txt": b""}, tmp_path / "dest"), threading.Event()
    threading.Thread(target=slow_fetcher).start()
    locked.wait()
    assert engine_args(dest, timeout=1.5)["model"] == str(dest)


def test_a_single_word_may_yet_become_a_directory_but_is_told_about_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelstageError, match=r"^not_staged: 'gpt2' .*`hf download"):
        engine_args("gpt2", timeout=0.3)
