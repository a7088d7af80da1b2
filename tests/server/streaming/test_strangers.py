"""Any process of the pod can reach the reader's socket, or take its name. Only the load's own are trusted."""

import asyncio
import socket
import sys

import pytest

from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.status.progress import Progress
from modelstage.streaming.early import EarlyReader
from modelstage.streaming.plan import FIRST_LOAD, reader_name
from testbed.process import Process, run, wait_until
from testbed.ranks import start_rank
from tests.fetcher.confinement import as_user, needs_root

PEER = """
import socket, sys
line = socket.socket(socket.AF_UNIX)
line.connect("\\0" + sys.argv[1])
data, descriptors, *_ = socket.recv_fds(line, 8, 1)
print(len(data), len(descriptors))
"""
SQUATTER = """
import contextlib, os, socket, sys, time
listener = socket.socket(socket.AF_UNIX)
listener.bind("\\0" + sys.argv[1])
if sys.argv[2] == "listens":
    listener.listen()
print("bound", flush=True)
while sys.argv[2] == "listens":
    with listener.accept()[0] as line, contextlib.suppress(ConnectionError):
        socket.send_fds(line, [os.getpid().to_bytes(8, "little")], [os.memfd_create("mock")])
        if line.recv(1):
            print("trusted", flush=True)
time.sleep(600)
"""


def name_of(node):
    return reader_name(prove(node.staged, Policy()), Options(state_dir=node.memory), FIRST_LOAD)


@needs_root
def test_a_peer_of_another_user_gets_no_window_and_does_not_disturb_the_load(node):
    first, second = node.jobs(2)
    peer = [sys.executable, "-c", PEER, name_of(node)]
    with start_rank(first) as rank:
        wait_until(lambda: rank.delivered)
        assert run([*as_user(1000), *peer]).stdout == "0 0\n"
        assert run(peer).stdout == "8 1\n"
        node.load([second])
        assert rank.wait()["crcs"] == node.crcs
    assert node.checkpoints_read < 1.001


@needs_root
@pytest.mark.parametrize("how", ["listens", pytest.param("only binds", marks=pytest.mark.slow)])
def test_a_squatter_on_the_name_feeds_no_rank_and_none_waits_for_the_others(how, node):
    with Process([*as_user(1000), sys.executable, "-c", SQUATTER, name_of(node), how]) as squatter:
        wait_until(lambda: squatter.result().stdout, process=squatter)
        results = node.load(node.jobs(2))
        assert (squatter.running, squatter.result().stdout) == (True, "bound\n")
    assert [len(result.named("sharing_off")) for result in results] == [1, 1]
    assert not any(result.named("ranks_left_behind") for result in results)


@needs_root
def test_the_supervisor_reads_nothing_ahead_that_no_rank_could_find(node):
    proof, options = prove(node.staged, Policy()), Options(state_dir=node.memory)
    early = EarlyReader(proof, options, Progress(), ranks=1, reserved=0, variables={})
    with Process([*as_user(1000), sys.executable, "-c", SQUATTER, name_of(node), "listens"]) as squatter:
        wait_until(lambda: squatter.result().stdout, process=squatter)
        asyncio.run(asyncio.wait_for(early.run(), 20))
        assert (squatter.result().stdout, node.checkpoints_read) == ("bound\n", 0)


@needs_root
def test_a_process_of_another_container_is_a_stranger_even_under_the_same_user(tmp_path):
    script = """
import socket, sys
from modelstage.streaming.messages import process_behind
line = socket.socket(socket.AF_UNIX)
line.connect(sys.argv[1])
print(bool(process_behind(line)))
"""
    command = [sys.executable, "-c", script, tmp_path / "s"]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        assert run(command).stdout == "True\n"
        assert run(["unshare", "--pid", "--fork", *command]).stdout == "False\n"
