"""Whoever is killed or frozen, the others get the right tensors or a named failure, and leave nothing."""

import contextlib
import dataclasses
import os
import random
import signal
import sys
import time

import pytest

from testbed import faults
from testbed.checkpoints import shard, small_files
from testbed.link import Link
from testbed.pieces import bytes_in
from testbed.process import MODELSTAGE, Process, free_port, run, wait_until
from testbed.procfs import is_gone, parent_of
from testbed.ranks import start_rank, start_ranks
from tests.server.streaming.conftest import WINDOW

TIMEOUT = 6
BOUND = 60  # Several times what any recovery takes with that timeout.
SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
CASES = [
    pytest.param(victim, fate, seed, marks=[pytest.mark.slow] if seed or fate == "frozen" else [])
    for victim in ("rank", "starter", "reader", "streamer", "sidecar")
    for fate in SIGNALS
    for seed in range(3)
]


def reader_and_starter(node, ranks):
    def look():
        return [(pid, r) for pid in node.readers() for r in ranks if r.process.pid == parent_of(pid)]

    return wait_until(look)[0]


def leaves_no_process(node):
    """The window goes with the last process that has it."""
    return wait_until(lambda: not node.helpers(), 5, what="the reader and its children to end")


@contextlib.contextmanager
def start_sidecar(node, cache):
    flags = ["--sidecar", "--listen", f"127.0.0.1:{free_port()}", "--state-dir", node.memory]
    flags += ["--head-start", 4 * WINDOW, *(["--node-cache", cache] if cache else [])]
    command = [MODELSTAGE, "fetch", node.staged.manifest.source, node.staged.path, *flags]
    with Process(command, env=node.env) as sidecar:
        sidecar.wait_for_event("head_start")
        try:
            yield sidecar
        finally:
            sidecar.stop(signal.SIGKILL)


@pytest.mark.parametrize(("victim", "fate", "seed"), CASES)
def test_at_a_random_point(victim, fate, seed, node):
    chance = random.Random(f"{victim} {fate} {seed}")
    cache = node.cache if seed == 2 else None
    jobs = node.jobs(3, timeout=TIMEOUT, node_cache=cache)
    node.relay.link = Link(70e6)
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(start_sidecar(node, cache)) if victim == "sidecar" else None
        ranks = stack.enter_context(start_ranks(jobs))
        reader, starter = reader_and_starter(node, ranks)
        rank = {"starter": starter, "rank": next(r for r in ranks if r is not starter)}.get(victim)
        if is_early := seed == 1 or victim == "sidecar":  # While the reader starts, and the ranks join it.
            time.sleep(chance.uniform(0, 0.5))
        else:
            at = chance.randrange(1, len(node.crcs) // 2)
            wait_until(lambda: starter.delivered >= at)
        if victim == "streamer":
            pid = wait_until(lambda: node.helpers("_process"))[0]
        else:
            pid = rank.process.pid if rank else sidecar.pid if sidecar else reader
        os.kill(pid, SIGNALS[fate])

        may_fail = victim == "reader" or (is_early and (victim, fate) == ("starter", "frozen"))
        deadline = time.monotonic() + BOUND
        for other in (each for each in ranks if each is not rank):
            other.process.join(deadline - time.monotonic())
            if may_fail and other.process.exitcode:
                assert other.result().reason in ("stream_failed", "store_stalled"), other.result()
                assert "The process that reads" in other.result().stderr
            else:
                assert other.wait(0)["crcs"] == node.crcs
        assert may_fail or node.checkpoints_read < 2
        node.relay.link = Link()
        if rank and fate == "frozen":
            os.kill(pid, signal.SIGCONT)
            assert rank.wait(BOUND)["crcs"] == node.crcs
        assert leaves_no_process(node)
    assert bytes_in(node.window) == 0
    if cache:  # The container starts again, on what is left there.
        node.load(jobs)


def test_a_reader_that_dies_before_its_first_piece_is_started_again(node):
    stall = node.relay.inject(faults.stall(), when=faults.from_streamer)
    with start_ranks(node.jobs(2)) as ranks:
        reader, _ = reader_and_starter(node, ranks)
        wait_until(lambda: stall.hits)
        os.kill(reader, signal.SIGSTOP)
        node.relay.heal()
        os.kill(reader, signal.SIGKILL)
        assert [rank.wait()["crcs"] for rank in ranks] == [node.crcs] * 2
    assert leaves_no_process(node)


def test_the_reader_and_a_frozen_streamer_end_with_the_last_rank(node):
    node.relay.link = Link(20e6)
    with start_ranks(node.jobs(2)) as ranks:
        wait_until(lambda: ranks[0].delivered)
        os.kill(node.helpers("streamer_process")[0], signal.SIGSTOP)
    assert leaves_no_process(node)


def test_a_rank_joins_the_reader_of_one_that_has_died(node):
    first, second, third = node.jobs(3)
    with start_rank(first) as starter:
        reader, _ = reader_and_starter(node, [starter])
        with start_rank(second) as other:
            wait_until(lambda: other.delivered)
            starter.process.kill()
            starter.process.join()
            assert node.readers() == [reader]
            node.load([third])
            assert other.wait()["crcs"] == node.crcs
    assert node.checkpoints_read < 1.001


def test_a_fork_that_ends_during_a_stream_leaves_it_to_its_parent(node):
    script = """
import os, sys
from modelstage_vllm import stream_weights
stream = stream_weights(sys.argv[1])
next(stream)
if not os.fork():
    sys.exit()
os.wait()
print(1 + sum(1 for _ in stream))
"""
    result = run([sys.executable, "-c", script, node.staged.path], env=node.job().env)
    assert result.stdout == f"{len(node.crcs)}\n", result


@pytest.fixture
def small_node(node_with):
    """Its model fits the window, which keeps all of it for a rank that is still to come."""
    return node_with(small_files() | {"model.safetensors": shard("abcdefghijklmno", tensor_bytes=600_000)})


def test_the_window_is_freed_when_one_rank_has_ended_well_and_the_other_never_comes(small_node):
    small_node.load([small_node.job(0, 2)])
    assert leaves_no_process(small_node)
    assert bytes_in(small_node.memory) < 100_000


def test_a_failed_load_leaves_nothing_of_an_overwrite_for_the_next(small_node, bucket):
    node, key = small_node, "model/model.safetensors"
    other = shard("abcdefghijklmno", tensor_bytes=600_000, seed=1)
    node.relay.inject(faults.first(lambda: bucket.put(key, other)), when=faults.from_streamer)
    # The process lives on after its failure, as a notebook's would, and so could keep its reader.
    with start_rank(dataclasses.replace(node.job(0, 2), lingers=True)) as rank:
        assert wait_until(lambda: rank.result().reason) == "source_changed"
        assert leaves_no_process(node)
        bucket.put(key, node.files["model.safetensors"])
        node.load(node.jobs(2))


def test_the_reader_ends_with_a_rank_whose_fork_lives_on_with_its_socket(node):
    script = """
import os, sys, time
from modelstage_vllm import stream_weights
stream = stream_weights(sys.argv[1])
next(stream)
if child := os.fork():
    print(child, flush=True)
else:
    os.closerange(0, 3)
time.sleep(600)
"""
    with Process([sys.executable, "-c", script, node.staged.path], env=node.job().env) as rank:
        fork = int(wait_until(lambda: rank.result().stdout, process=rank))
        try:
            assert node.readers()
            os.kill(rank.pid, signal.SIGKILL)
            assert wait_until(lambda: rank.result().code is not None and not node.readers(), 10)
            assert not is_gone(fork)
        finally:
            os.kill(fork, signal.SIGKILL)
