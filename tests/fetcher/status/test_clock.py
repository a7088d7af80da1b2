"""A step of the wall clock changes no duration, and no order of events."""

import json
import sys
import time

import pytest

from modelstage.status.progress import Progress
from modelstage.status.records import read_records, record_path
from modelstage.status.summary import summarise
from testbed.process import run

STEPS = [300, -300]


def process(state, name, step, statements):
    """Another process, which starts after the step."""
    script = f"""
import pathlib, time
wall = time.time
time.time = lambda: wall() + {step}
from modelstage import ModelstageError, Reason
from modelstage.status.progress import Progress
progress = Progress(pathlib.Path({str(state)!r}), {name!r})
{statements}
"""
    result = run([sys.executable, "-c", script])
    assert result.code == 0, result


def step_clock(monkeypatch, step):
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + step)


@pytest.mark.parametrize("step", STEPS)
def test_phases_and_boot_steps_keep_their_lengths(step, tmp_path, monkeypatch):
    began = time.monotonic()
    ours = Progress(tmp_path, "server", background=False)
    ours.enter("booting")
    ours.begin_boot_step("import")
    step_clock(monkeypatch, step)
    process(tmp_path, "rank-0", step, "progress.begin_boot_step('model'); time.sleep(0.01)")
    process(tmp_path, "rank-1", step, "progress.enter('loading'); time.sleep(0.01)")
    status = summarise(ours.all_records())
    lengths, elapsed = status.phase_seconds | status.boot.step_seconds, time.monotonic() - began
    assert set(lengths) == {"booting", "loading", "import", "model"}
    assert all(0 < seconds < elapsed for seconds in lengths.values()), lengths


def test_the_first_failure_stays_the_first(tmp_path):
    for name, step, reason in (("rank-1", 0, "SOURCE_CHANGED"), ("rank-0", -300, "VLLM_FAILED")):
        process(tmp_path, name, step, f"progress.failed(ModelstageError(Reason.{reason}, 'No.', 'Mend.'))")
    assert summarise(read_records(tmp_path)).last_error["reason"] == "source_changed"


def test_a_restarted_sidecar_keeps_the_phases_from_before_a_step(tmp_path):
    process(tmp_path, "fetcher", 300, "progress.enter('staging'); time.sleep(0.01)")
    ours = Progress(tmp_path, "fetcher", background=False)
    ours.inherit(read_records(tmp_path)["fetcher"], phases=True)
    ours.enter("staged")
    assert 0 < summarise(read_records(tmp_path)).phase_seconds["staging"] < 100


def test_a_restarted_sidecar_drops_the_phases_from_before_a_reboot(tmp_path):
    record_path(tmp_path, "fetcher").write_text(json.dumps({"phases": {"staged": time.monotonic() + 1e6}}))
    ours = Progress(tmp_path, "fetcher", background=False)
    ours.inherit(read_records(tmp_path)["fetcher"], phases=True)
    ours.enter("staged")
    time.sleep(0.01)
    assert 0 < summarise(read_records(tmp_path)).phase_seconds["staged"] < 100
