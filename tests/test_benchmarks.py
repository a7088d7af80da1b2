"""The benchmarks and `make test-gpu` still run. Nothing here measures speed."""

import json
import sys

import pytest

from benchmarks.scenarios import SCENARIOS
from benchmarks.targets import TARGETS
from testbed.process import ROOT, run

TEST_GPU = ["make", "test-gpu", f"PYTHON={sys.executable}", "SMALL=1"]


def test_every_target_names_contenders_that_exist():
    known = {f"{name}/{each}" for name, scenario in SCENARIOS.items() for each in scenario.contenders}
    named = {side for target in TARGETS for side in (target.subject, target.peer) if isinstance(side, str)}
    assert named - known == set()


def test_a_load_is_measured_beside_the_stock_streamer(tmp_path):
    arguments = ["load-one", "--small", "--runs=1", "--results", tmp_path]
    result = run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, timeout=300)

    assert result.code == 0, result
    for entry in json.loads((tmp_path / "load-one.json").read_text())["contenders"].values():
        assert entry["cpu_seconds"]["median"] > 0
        assert entry["checkpoints_read"]["median"] == pytest.approx(1, abs=0.05)


def test_the_gpu_tests_fail_without_a_gpu():
    result = run(TEST_GPU, env={"CUDA_VISIBLE_DEVICES": "", "DEVICE": None}, cwd=ROOT, timeout=300)
    assert result.code != 0
    assert "Torch can use no GPU" in result.stdout, result


@pytest.mark.slow
def test_the_gpu_tests_pass_on_the_host():
    result = run([*TEST_GPU, "DEVICE=cpu"], cwd=ROOT, timeout=900)
    assert result.code == 0, result
