"""Ranks in processes of their own share one read of a model that is many times their window."""

import contextlib
import dataclasses
import os
import signal
import time
import zlib

import pytest
import torch

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.streaming.tensors import Destination, stream_tensors
from modelstage.system.sizes import MIB
from modelstage_vllm import stream_weights
from testbed import faults
from testbed.checkpoints import shard, small_files
from testbed.evidence import flip_in_transit, reads_byte, sealed, upload_with_crc
from testbed.link import Link
from testbed.pieces import bytes_in, fill_head_start, sampling
from testbed.process import MODELSTAGE, Process, free_port, wait_until
from testbed.ranks import start_rank, start_ranks
from tests.fetcher.confinement import needs_root
from tests.server.streaming.conftest import WINDOW
from tests.support.readers import window_bytes

HELD = 8 * MIB  # By one rank: a batch of pieces, and the one with its latest tensor.


@contextlib.contextmanager
def watched(jobs):
    """The ranks, and samples of their window's memory."""
    with start_ranks(jobs) as ranks:
        pids = [rank.process.pid for rank in ranks]
        with sampling(lambda: window_bytes(*pids[:2]), 0.02) as used:
            yield ranks, used


def test_eight_ranks_share_one_read_and_stay_inside_the_window(node_with, wide_files):
    node = node_with(sealed(wide_files))
    with watched(node.jobs(8, verify="require")) as (ranks, used):
        assert [rank.wait()["crcs"] for rank in ranks] == [node.crcs] * 8
        assert sum(len(rank.result().named("streaming")) for rank in ranks) == 1
    assert 1 <= node.checkpoints_read < 1.001
    assert WINDOW / 2 < max(used) <= WINDOW + 3 * HELD < node.size / 2
    assert (node.bytes_from("store"), node.bytes_from("neighbour")) == (node.size, 7 * node.size)
    assert node.status.integrity[0].verified_bytes == 8 * node.size
    wait_until(lambda: not node.helpers(), 5)


def test_ranks_that_keep_their_tensors_share_them_and_do_not_keep_the_window_after_the_load(node):
    with watched(node.jobs(2, keeps=True)) as (ranks, used):
        results = [rank.wait() for rank in ranks]
    assert [result["crcs"] for result in results] == [node.crcs] * 2
    assert max(result["mapped"] for result in results) <= 4 * MIB
    assert node.size / 2 < max(used) <= node.size + WINDOW
    assert node.checkpoints_read < 1.001


@pytest.mark.parametrize("keeps", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tensors_that_are_larger_than_the_window_are_read_once_and_only_two_are_in_memory(keeps, node_with):
    size = 24 * MIB + 4
    node = node_with(small_files() | {"model.safetensors": shard("abcdef", tensor_bytes=size)})
    with watched(node.jobs(1 if keeps else 3, keeps=keeps)) as (ranks, used):
        assert [rank.wait()["crcs"] for rank in ranks] == [node.crcs] * len(ranks)
    assert node.checkpoints_read < 1.001
    assert WINDOW < size < max(used) <= 2 * size + 2.5 * WINDOW  # Free places need not fit the next piece.


def crc_then_spoil(data):
    found = zlib.crc32(data)
    data[:] = 0
    return found


def test_what_one_rank_writes_to_its_tensors_shows_to_no_other(node):
    writer, behind = node.jobs(2)
    node.load(
        [dataclasses.replace(writer, checksum=crc_then_spoil), dataclasses.replace(behind, pause=0.005)]
    )
    assert node.checkpoints_read < 1.001


def test_a_sidecar_s_head_start_flows_into_the_window(node):
    flags = ["--sidecar", "--listen", f"127.0.0.1:{free_port()}", "--head-start", WINDOW]
    command = [MODELSTAGE, "fetch", node.staged.manifest.source, node.staged.path, "--state-dir", node.memory]
    with Process([*command, *flags], env=node.relay.env) as sidecar:
        ahead = sidecar.wait_for_event("head_start_filled")["bytes"]
        node.load(node.jobs(3))
    assert node.bytes_from("head_start") == 3 * ahead > 2 * WINDOW
    assert node.checkpoints_read < 1.05
    assert bytes_in(node.window) == 0


def test_the_others_keep_the_pace_of_a_slow_rank(node):
    fast, slow = node.jobs(2)
    node.load([fast, dataclasses.replace(slow, pause=0.02)])
    assert node.checkpoints_read < 1.05


def test_a_rank_that_is_a_little_late_shares_all_the_same(node):
    first, second = node.jobs(2)
    with start_rank(first) as early:
        wait_until(lambda: early.delivered)
        time.sleep(1)
        node.load([second])
        assert early.wait()["crcs"] == node.crcs
    assert node.checkpoints_read < 1.05


def test_a_rank_that_does_not_come_in_time_is_given_up_and_then_loads_by_itself(node):
    *present, late = node.jobs(3, timeout=8)
    results = node.load(present)
    assert [event["late"] for result in results for event in result.named("ranks_left_behind")] == [True]
    assert node.checkpoints_read < 1.1
    node.load([late])


def test_a_frozen_rank_is_left_behind_and_ends_well_by_itself(node):
    node.relay.link = Link(60e6)
    with start_ranks(node.jobs(3, timeout=8)) as (frozen, *others):
        wait_until(lambda: frozen.delivered > 20)
        os.kill(frozen.process.pid, signal.SIGSTOP)
        assert [rank.wait()["crcs"] for rank in others] == [node.crcs] * 2
        assert node.checkpoints_read < 1.2
        node.relay.link = Link()
        os.kill(frozen.process.pid, signal.SIGCONT)
        assert frozen.wait()["crcs"] == node.crcs
    assert node.checkpoints_read < 2


def test_ranks_resume_through_failed_reads_and_an_outage(node):
    node.relay.link = Link(100e6)
    refusals = node.relay.inject(
        faults.error(403, "AccessDenied"), when=faults.from_streamer, skip=6, times=5
    )
    with start_ranks(node.jobs(3, timeout=30)) as ranks:
        wait_until(lambda: ranks[0].delivered > 60)
        node.relay.down(2)
        assert [rank.wait()["crcs"] for rank in ranks] == [node.crcs] * 3
    assert (refusals.hits, node.status.retries["stream_failed"] > 0) == (5, True)
    assert node.checkpoints_read < 1.25


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (faults.error(403, "AccessDenied"), "stream_failed"),
        pytest.param(faults.stall(after=1000), "store_stalled", marks=pytest.mark.slow),
    ],
)
def test_a_store_that_fails_for_good_ends_every_rank_by_name(fault, reason, node):
    node.relay.inject(fault, when=faults.from_streamer, skip=8)
    with start_ranks(node.jobs(2, timeout=3)) as ranks:
        for rank in ranks:
            rank.process.join(90)
        assert [rank.result().reason for rank in ranks] == [reason] * 2


def test_a_shard_that_is_replaced_ends_every_rank(node, bucket):
    path = node.staged.main_shards[-1]
    other = node.files[path][:-1] + b"!"
    replace = faults.first(lambda: bucket.put(f"model/{path}", other))
    node.relay.inject(replace, when=faults.from_streamer, skip=30)
    with start_ranks(node.jobs(2)) as ranks:
        for rank in ranks:
            rank.process.join(60)
        assert [rank.result().reason for rank in ranks] == ["source_changed"] * 2


@pytest.mark.parametrize("verify", ["auto", pytest.param("require", marks=pytest.mark.slow)])
def test_damage_is_found_once_and_reaches_no_rank(verify, node_with, wide_files):
    node = node_with(sealed(wide_files))
    chosen = reads_byte(node.staged.main_shards[1], 5 * MIB)
    flip = node.relay.inject(
        flip_in_transit(5 * MIB), when=lambda r: faults.from_streamer(r) and chosen(r), times=1
    )
    node.load(node.jobs(3, verify=verify))
    assert (flip.hits, node.status.retries) == (1, {"content_mismatch": 1})
    assert node.status.integrity[0].verified_bytes == 3 * node.size


@pytest.mark.parametrize("is_damaged", [False, True], ids=["sound", "damaged"])
def test_ranks_that_skip_tensors_are_verified_by_a_crc_of_the_whole_shard(
    is_damaged, minio, node_with, bucket
):
    node = node_with(small_files() | {"model.safetensors": shard("abcdefgh", tensor_bytes=3 * MIB)})
    staged = stage(upload_with_crc(bucket, node.files, "crc32"), node.folder / "with-crc")
    node.relay.requests.clear()
    if is_damaged:
        chosen = reads_byte("model.safetensors", MIB)
        node.relay.inject(flip_in_transit(MIB), when=lambda r: faults.from_streamer(r) and chosen(r))
    jobs = [
        dataclasses.replace(job, model=staged.path, only=only)
        for job, only in zip(node.jobs(2), (["a", "c"], ["a"]), strict=True)
    ]
    with start_ranks(jobs) as ranks:
        for job, rank in zip(jobs, ranks, strict=True):
            if is_damaged:
                rank.process.join(60)
                assert rank.result().reason == "content_mismatch"
            else:
                assert rank.wait()["crcs"] == {name: node.crcs[name] for name in job.only}
    if not is_damaged:
        (found,) = node.status.integrity
        assert (found.check, found.verified_bytes, found.unverified_bytes) == ("crc32", 9 * MIB, 0)
        assert 1 <= node.checkpoints_read < 1.001


@pytest.mark.parametrize("pins", [True, False], ids=["device ring", "pageable"])
def test_copies_to_a_device_are_verified_by_a_crc_too(pins, minio, node_with, bucket):
    node = node_with(small_files() | {"model.safetensors": shard("abcdefgh", tensor_bytes=MIB)})
    staged = stage(upload_with_crc(bucket, node.files, "crc32"), node.folder / "with-crc")
    chosen = reads_byte("model.safetensors", MIB)
    node.relay.inject(flip_in_transit(MIB), when=lambda r: faults.from_streamer(r) and chosen(r))
    with pytest.raises(ModelstageError, match=r"^content_mismatch"):
        list(stream_tensors(prove(staged, Policy()), destination=Destination(torch.device("cpu"), pins)))


def test_ranks_with_their_own_experts_share_only_what_they_have_in_common(node):
    def wanted(rank):
        return lambda name: int(name[-2:]) % 5 != 0 or int(name[-2:]) // 5 % 2 == rank

    jobs = [
        dataclasses.replace(job, only=[*filter(wanted(n), node.crcs)]) for n, job in enumerate(node.jobs(2))
    ]
    with start_ranks(jobs) as ranks:
        for job, rank in zip(jobs, ranks, strict=True):
            assert rank.wait()["crcs"] == {name: node.crcs[name] for name in job.only}
    assert 1 <= node.checkpoints_read < 1.05


def test_two_pipeline_stages_of_two_ranks_each_share_one_read(node):
    stages = [[name for name in node.crcs if int(name.split(".")[2]) // 2 == stage] for stage in range(2)]
    jobs = [
        dataclasses.replace(job, only=stages[n // 2]) for n, job in enumerate(node.jobs(4, window=24 * MIB))
    ]
    node.relay.link = Link(100e6)
    with start_ranks(jobs) as ranks:
        for job, rank in zip(jobs, ranks, strict=True):
            assert rank.wait()["crcs"] == {name: node.crcs[name] for name in job.only}
    assert node.checkpoints_read < 1.1


def test_a_window_that_is_smaller_than_a_piece_is_shared_all_the_same(node):
    node.load(node.jobs(2, window=MIB))
    assert node.checkpoints_read < 1.001


def test_ranks_with_different_demands_do_not_share_a_reader(node_with, wide_files):
    node = node_with(sealed(wide_files))
    chosen = reads_byte(node.staged.main_shards[1], 5 * MIB)
    node.relay.inject(flip_in_transit(5 * MIB), when=lambda r: faults.from_streamer(r) and chosen(r))
    with start_rank(node.job(0, 2, timeout=4, verify="off")) as careless:
        wait_until(lambda: careless.delivered)
        node.load([node.job(1, 2, timeout=4, verify="require")])
        assert len(careless.wait()["crcs"].items() - node.crcs.items()) == 1
    assert 2 <= node.checkpoints_read < 2.1


@pytest.mark.parametrize(("rank", "ranks"), [(2, 2), (-1, 2), (0, 0), ("0", 1)])
def test_a_rank_outside_the_count_is_refused(rank, ranks):
    with pytest.raises(ModelstageError, match=r"^bad_setting: local_rank is"):
        stream_weights("s3://bucket/model", local_rank=rank, local_ranks=ranks)


@pytest.mark.parametrize("why", ["late", pytest.param("frozen", marks=pytest.mark.slow)])
def test_ranks_that_were_left_behind_share_among_themselves(why, node):
    jobs = node.jobs(4, timeout=4, window=24 * MIB, pause=0.03)
    with contextlib.ExitStack() as stack:
        leaders = stack.enter_context(start_ranks(jobs[:2]))
        if why == "frozen":
            others = stack.enter_context(start_ranks(jobs[2:]))
            wait_until(lambda: all(rank.delivered for rank in others))
            for rank in others:
                os.kill(rank.process.pid, signal.SIGSTOP)
        wait_until(lambda: leaders[0].delivered > 60)
        if why == "frozen":
            for rank in others:
                os.kill(rank.process.pid, signal.SIGCONT)
        else:
            others = stack.enter_context(start_ranks(jobs[2:]))
        assert [rank.wait()["crcs"] for rank in (*leaders, *others)] == [node.crcs] * 4
        assert any(rank.result().named("ranks_left_behind") for rank in leaders)
    assert node.checkpoints_read < 2.5


def test_four_stages_that_keep_their_tensors_wait_for_nobody(node_with):
    names = [f"model.layers.{layer}.{part}" for layer in range(4) for part in "abcd"]
    node = node_with(sealed(small_files() | {"model.safetensors": shard(names, tensor_bytes=7 * MIB)}))
    jobs = [
        dataclasses.replace(job, only=names[4 * (n // 2) :][:4])
        for n, job in enumerate(node.jobs(8, window=48 * MIB, keeps=True))
    ]
    with start_ranks(jobs) as ranks:
        for job, rank in zip(jobs, ranks, strict=True):
            assert rank.wait()["crcs"] == {name: node.crcs[name] for name in job.only}
            assert not rank.result().named("ranks_left_behind")
    assert node.checkpoints_read < 1.1


@needs_root
def test_ranks_of_another_user_free_head_start_s_pieces_in_a_volume_s_root(node):
    node.memory.chmod(0o1777)
    window = Options(head_start_dir=node.memory).head_start_folder
    fill_head_start(window, node.staged, node.files, lambda number: number < 3)
    staged = stage(node.staged.manifest.source, node.memory / "model")
    node.relay.requests.clear()
    jobs = node.jobs(2, head_start_dir=node.memory, window=24 * MIB)
    node.load([dataclasses.replace(job, model=staged.path, uid=1000) for job in jobs])
    assert (node.checkpoints_read < 0.95, bytes_in(window)) == (True, 0)


@needs_root
def test_ranks_that_cannot_free_head_start_s_pieces_take_them_all_the_same(node):
    node.memory.chmod(0o1777)
    fill_head_start(node.window, node.staged, node.files, lambda number: number < 6).chmod(0o755)
    for piece in node.window.iterdir():
        piece.chmod(0o644)
    staged = stage(node.staged.manifest.source, node.memory / "model")
    node.relay.requests.clear()
    node.load([dataclasses.replace(job, model=staged.path, uid=1000) for job in node.jobs(2)])
    assert node.checkpoints_read < 1.01 - bytes_in(node.window) / node.size < 0.9
