"""The supervisor's state directory and its port."""

import signal
import sys
from pathlib import Path

import pytest

from modelstage_vllm.serve.command import state_directory
from testbed.engine import engine_environment
from testbed.process import MODELSTAGE, Process, free_port, http, run, wait_for_http, wait_until
from tests.fetcher.confinement import as_user, needs_root
from tests.support import clients

HOLDER = """
import time
from modelstage_vllm.serve.command import state_directory
with state_directory(None) as folder:
    (folder / "record").write_text("kept")
    print(folder, flush=True)
    time.sleep(600)
"""
CHOOSER = """
import pathlib, sys
from modelstage.options import Options
from modelstage.staging.destination import cache_directory
from modelstage_vllm.serve.command import state_directory
with state_directory(pathlib.Path(sys.argv[1])) as folder:
    print(folder, cache_directory(Options()))
"""


@needs_root
def test_folders_that_only_a_capability_reaches_are_used(tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir(mode=0o700)
    (folder := closed / "open").mkdir()
    folder.chmod(0o777)
    result = run(
        [*as_user(54321), sys.executable, "-c", CHOOSER, folder], env={"XDG_CACHE_HOME": str(folder)}
    )
    assert result.stdout.split() == [str(folder), str(folder / "modelstage")], result


@pytest.mark.parametrize("given", [False, True])
def test_a_killed_supervisors_folder_is_removed_at_once_and_a_living_ones_never(given, tmp_path):
    with Process([sys.executable, "-c", HOLDER]) as holder:
        folder = Path(wait_until(lambda: holder.result().stdout, process=holder).strip())
        with state_directory(tmp_path if given else None):
            assert (folder / "record").exists()
        holder.stop(signal.SIGKILL)
    with state_directory(tmp_path if given else None):
        assert not folder.exists()


def test_no_client_can_silence_the_routes_or_write_to_the_log(tmp_path):
    port = free_port()
    command = [MODELSTAGE, "serve", tmp_path / "late", "--listen", f"127.0.0.1:{port}"]
    with Process(clients.with_file_limit(256, command), env=engine_environment()) as process:
        wait_for_http(f"http://127.0.0.1:{port}/healthz", process=process)
        clients.send_malformed_requests(port)
        with clients.half_sent_requests(port, 1100):
            assert http(f"http://127.0.0.1:{port}/healthz", timeout=20)[0] == 200
            result = process.stop()
    assert result.code == 0
    assert [text for text in (clients.TOKEN, "Traceback") if text in result.stderr] == []
