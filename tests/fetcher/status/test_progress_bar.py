"""What the bar says of a start."""

import dataclasses
import socket
import subprocess
import sys
import time

import pytest

from modelstage.status.progress_bar import Bar
from modelstage.status.summary import summarise
from modelstage.system.sizes import GIB


def bar_of(**status):
    return Bar.of_start(dataclasses.replace(summarise({}), **status))


@pytest.mark.parametrize("phase", ["checking", "booting", "loading"])
def test_the_bar_shows_weights_from_their_first_byte(phase):
    bar = bar_of(phase=phase, progress=0.25, expected_bytes=4 * GIB, eta_seconds=95)
    assert bar.text(80) == f"{phase} [#####---------------]  25% of 4.0 GiB, 1 min 35 s left"
    assert bool(bar_of(phase=phase, progress=0)) == (phase == "loading")


@pytest.mark.parametrize("phase", ["staged", "warming", "serving", "draining", "stopped", "failed"])
def test_there_is_no_bar_while_nothing_is_on_its_way(phase):
    assert bar_of(phase=phase, progress=1) is None


def test_a_narrow_terminal_gets_less_but_always_the_percentage():
    bar = Bar("prefetching", 0.999, 140 * GIB, GIB, 4000)
    assert bar.text(120).endswith("#-]  99% of 140.0 GiB, 1.0 GiB/s, 1 h 6 min left")
    for columns in range(1, 120):
        assert len(bar.text(columns)) <= columns
        assert "99%" in bar.text(columns) or columns < 5


def test_the_estimate_goes_by_what_this_run_has_moved():
    began = time.monotonic() - 100
    resumed = Bar.of_bytes("prefetching", 9 * GIB, 10 * GIB, began=began, had=8 * GIB)
    assert (resumed.fraction, resumed.seconds_left) == (0.9, pytest.approx(100, rel=0.1))
    assert Bar.of_bytes("pushing", 1000, 10 * GIB, began=began).seconds_left is None


def test_a_result_is_one_write_so_that_nothing_comes_before_its_newline():
    script = "from modelstage.status.logs import screen; screen.print_result('result')"
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # It keeps writes apart.
    with ours, theirs:
        subprocess.run([sys.executable, "-u", "-c", script], stdout=theirs, check=True)
        assert ours.recv(100, socket.MSG_DONTWAIT) == b"result\n"
