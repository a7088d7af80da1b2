"""`serve` shares a terminal with vLLM, and the loader shares a log with it."""

import json
import re
import sys

import pytest

from testbed import models
from testbed.checkpoints import read_files
from testbed.engine import START_TIMEOUT, engine_flags
from testbed.evidence import digest, sealed
from testbed.link import Link
from testbed.process import free_port, run
from tests.support.terminal import Terminal

pytestmark = [pytest.mark.engine, pytest.mark.slow]

OFFLINE = """
import sys
from vllm import LLM
from modelstage_vllm import engine_args
if __name__ == "__main__":
    LLM(**engine_args(sys.argv[1]), max_model_len=256, enforce_eager=True)
"""


def test_serve_tears_none_of_vllms_lines_and_ends_its_start_with_a_summary(
    bucket, relay, engine_env, tmp_path
):
    files, port = read_files(models.llama()), free_port()
    uri = bucket.upload(sealed(files), "llama")
    relay.link = Link(models.weight_bytes(models.llama()) / 8)
    # vLLM loads a draft from a disk itself, with a bar of its own.
    draft = json.dumps({"method": "draft_model", "model": str(models.llama()), "num_speculative_tokens": 1})
    flags = [*engine_flags(port), "--head-start", "0", "--boot", "spawn", "--speculative-config", draft]
    with Terminal("serve", uri, *flags, env=relay.env | engine_env, columns=70) as terminal:
        terminal.wait_for("  Weights ", START_TIMEOUT)
        terminal.press_ctrl_c()
        view = terminal.wait()
    assert view.erased == []
    assert all(re.match(r"\w+( \[[#-]+\]|: .* read$)", line) for line in view.leftovers)
    assert "Completed |" not in view.raw
    assert re.search(r"^\d\d:\d\d:\d\d \[info *\] loaded +rank=0 ", view.text, re.MULTILINE)
    assert [
        line for line in view.lines if ") INFO " in line and not re.match(r"\(\S+ pid=\d+\) ", line)
    ] == []
    start = view.lines.index("Serving llama")
    summary = dict(line.split(maxsplit=1) for line in view.lines[start + 1 : start + 6])
    assert (summary["Source"], summary["Digest"]) == (uri, digest(files))
    assert summary["URL"].startswith(f"http://127.0.0.1:{port}")
    assert "loading " in summary["Time"]
    assert summary["Weights"].endswith("iB/s (100% from the store)")


def test_a_flag_that_vllm_refuses_is_the_last_thing_on_the_screen(bucket, engine_env):
    arguments = [bucket.upload(models.llama()), "--no-such-flag"]
    with Terminal("serve", *arguments, env=bucket.store.env | engine_env) as terminal:
        view = terminal.wait(2, START_TIMEOUT)
    assert re.fullmatch(r"vllm_failed: .*--no-such-flag.*\nTo fix: .*", "\n".join(view.lines[-2:]))
    assert view.erased == []


@pytest.mark.parametrize(("level", "events"), [("INFO", ["streaming", "loaded"]), ("WARNING", [])])
def test_in_a_program_the_loader_logs_at_vllms_level(level, events, bucket, engine_env, tmp_path):
    (tmp_path / "offline.py").write_text(OFFLINE)
    env = bucket.store.env | engine_env | {"VLLM_LOGGING_LEVEL": level}
    result = run(
        [sys.executable, tmp_path / "offline.py", bucket.upload(models.llama())],
        env=env,
        timeout=START_TIMEOUT,
    )
    assert result.code == 0, result
    assert [event["event"] for event in result.events if event["level"] == "info"] == events
