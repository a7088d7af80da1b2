import re

import pytest

from testbed.checkpoints import checkpoint, shard, write_files
from testbed.process import modelstage


@pytest.mark.slow
def test_bench_prints_settings_that_the_stream_accepts(bucket):
    env = bucket.store.env
    result = modelstage("bench", bucket.upload(checkpoint()), "--sample", "6Ki", env=env, timeout=300)
    assert result.code == 0, result
    assert result.stdout.startswith("6.0 KiB to cpu")
    assert sum("MiB " in line for line in result.stdout.splitlines()) >= 4
    exports = dict(
        line.removeprefix("export ").split("=") for line in result.stdout.splitlines() if "export" in line
    )
    assert len(exports) == 4
    assert modelstage("check", bucket.uri("model"), env=env | exports).code == 0


def test_a_device_that_is_not_there_is_named(bucket):
    result = modelstage("bench", bucket.upload(checkpoint()), "--device", "cuda:99", env=bucket.store.env)
    assert (result.code, result.reason) == (2, "bad_setting")


@pytest.mark.slow
def test_a_folder_has_only_its_read_buffer_to_tune(tmp_path):
    result = modelstage("bench", write_files(checkpoint(), tmp_path), timeout=300)
    assert re.findall(r"export (\w+)=", result.stdout) == ["RUNAI_STREAMER_MEMORY_LIMIT"], result


def test_an_adapter_has_nothing_to_measure(tmp_path):
    write_files({"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["a"])}, tmp_path)
    assert modelstage("bench", tmp_path).reason == "wrong_kind"


def test_a_child_that_dies_is_named_with_its_last_words(tmp_path):
    broken = write_files({"torch.py": b"raise ImportError('no such library')"}, tmp_path / "broken")
    result = modelstage("bench", write_files(checkpoint(), tmp_path / "model"), env={"PYTHONPATH": broken})
    assert result.reason == "stream_failed"
    assert "exited with code 1 (ImportError: no such library)" in result.stderr
