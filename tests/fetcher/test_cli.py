"""The command line itself: its help, a terminal, an interrupt, and a bug."""

import contextlib
import os
import signal
import subprocess
import sys

from modelstage.errors import as_failure
from modelstage.status.logs import report_failure
from testbed import faults
from testbed.process import MODELSTAGE, clean_environment, run, start_modelstage, wait_until
from tests.fetcher.outcomes import logged


def test_without_arguments_the_module_shows_the_commands():
    result = run([sys.executable, "-m", "modelstage"])
    assert result.code == 2
    assert all(f"  {name} " in result.stderr for name in ("bench", "check", "fetch", "serve"))


def test_a_terminal_gets_a_progress_line_and_no_json(uri, relay, dest):
    relay.inject(faults.error(503), times=3)
    ours, theirs = os.openpty()
    shown = b""
    with subprocess.Popen(
        [MODELSTAGE, "fetch", uri, dest], env=clean_environment(relay.env), stderr=theirs
    ) as fetcher:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # EIO is its end.
            while chunk := terminal.read(4096):
                shown += chunk
    assert fetcher.returncode == 0
    assert b"listing: 0 B read" in shown
    assert b"retrying" in shown
    assert b'"event"' not in shown


def test_an_interrupted_check_ends_as_a_shell_expects(uri, relay):
    relay.inject(faults.stall())
    with start_modelstage(
        "check", uri, env=relay.env, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as check:
        wait_until(lambda: relay.requests, process=check)
        result = check.stop(signal.SIGINT)
    assert (result.code, "Traceback" in result.stderr) == (130, False)


def test_a_bug_is_reported_as_one_with_its_traceback(capsys, tmp_path):
    try:
        {}["Key"]
    except KeyError as error:
        code = report_failure(as_failure(error), tmp_path / "why")
    assert code == 1
    assert "test_cli.py" in logged(capsys, "failed")[0]["traceback"]
    assert (tmp_path / "why").read_text().startswith("internal_error: Unexpected KeyError: 'Key'.")
