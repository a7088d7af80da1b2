import re
import signal

import pytest

from modelstage.system.sizes import MIB
from testbed import faults
from testbed.checkpoints import checkpoint, shard, write_files
from testbed.process import modelstage, start_modelstage, wait_until
from testbed.procfs import is_gone
from tests.support.readers import reading_processes


@pytest.mark.slow
def test_bench_prints_settings_that_the_stream_accepts(bucket):
    env, uri = bucket.store.env, bucket.upload(checkpoint(tensor_bytes=3 * MIB))
    result = modelstage("bench", uri, "--sample", "6Mi", env=env, timeout=300)
    assert result.code == 0, result
    assert result.stdout.startswith("6.0 MiB to cpu")
    rows = [line.split()[:-2] for line in result.stdout.splitlines() if line.count("MiB ") == 2]
    assert len({row[0] for row in rows}) >= 2, result
    assert len({row[1] for row in rows}) >= 2, result
    exports = dict(
        line.removeprefix("export ").split("=") for line in result.stdout.splitlines() if "export" in line
    )
    assert len(exports) == 5
    checked = modelstage("check", bucket.uri("model"), env=env | exports)
    assert checked.code == 0, checked.stdout


def test_a_device_that_is_not_there_is_named(bucket):
    result = modelstage("bench", bucket.upload(checkpoint()), "--device", "cuda:99", env=bucket.store.env)
    assert (result.code, result.reason) == (2, "bad_setting")


@pytest.mark.slow
def test_a_folder_has_only_its_window_to_tune(tmp_path):
    result = modelstage("bench", write_files(checkpoint(), tmp_path), timeout=300)
    assert re.findall(r"export (\w+)=", result.stdout) == ["RUNAI_STREAMER_MEMORY_LIMIT"], result


def test_an_adapter_has_nothing_to_measure(tmp_path):
    write_files({"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["a"])}, tmp_path)
    assert modelstage("bench", tmp_path).reason == "wrong_kind"


@pytest.mark.parametrize(
    ("command", "sig"),
    [
        ("check", signal.SIGINT),
        ("check", signal.SIGTERM),
        ("bench", signal.SIGINT),
        pytest.param("bench", signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_a_stalled_trial_and_its_processes(command, sig, bucket, relay):
    stall = relay.inject(faults.stall(), when=faults.from_streamer)
    with start_modelstage(command, bucket.upload(checkpoint()), "--timeout", 600, env=relay.env) as process:
        wait_until(lambda: stall.hits, 120, process=process)
        reader, streamer = reading_processes(process.pid)
        result = process.stop(sig, timeout=10)
        wait_until(lambda: is_gone(reader) and is_gone(streamer), 10)
    assert (result.code, "Traceback" in result.stderr) == (128 + sig, False), result
