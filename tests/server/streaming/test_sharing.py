"""Ranks in processes of their own share one read of a model that is many times their window."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.pieces.layout import cut
from modelstage.pieces.window import Window
from modelstage.system.sizes import MIB
from modelstage_vllm import stream_weights
from testbed import faults
from testbed.checkpoints import shard, small_files
from testbed.evidence import flip_in_transit, reads_byte, sealed
from testbed.link import Link
from testbed.pieces import bytes_in, fill_window, sampling
from testbed.process import MODELSTAGE, ROOT, Process, free_port, run, wait_until
from testbed.ranks import start_rank, start_ranks
from tests.fetcher.confinement import needs_root
from tests.server.streaming.conftest import ROOM, WINDOW
from tests.support.pod import with_own_folders

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]


@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_divide_one_read_and_stay_inside_the_window(ranks, node):
    node.relay.link = Link(100e6)
    with sampling(lambda: bytes_in(node.window)) as used:
        node.load(node.jobs(ranks))
    assert 1 <= node.checkpoints_read < 1.05
    assert MIB < max(used) <= WINDOW < node.size / 6
    assert node.bytes_from("store") + node.bytes_from("neighbour") == ranks * node.size
    assert node.bytes_from("store") < 1.05 * node.size
    assert sum(rank.bytes_by_origin["store"] > 0 for rank in node.status.ranks.values()) > ranks // 2
    assert bytes_in(node.window) == 0


def test_a_model_that_keeps_its_tensors_holds_no_piece(node):
    with start_ranks(node.jobs(2, keeps=True)) as ranks:
        results = [rank.wait() for rank in ranks]
    assert [(result["crcs"], result["mapped"]) for result in results] == [(node.crcs, 0)] * 2
    assert node.checkpoints_read < 1.05


def test_a_tensor_that_is_larger_than_the_window_is_read_once(node_with):
    node = node_with(small_files() | {"model.safetensors": shard(["a", "b"], tensor_bytes=70 * MIB + 6)})
    with sampling(lambda: bytes_in(node.window)) as used:
        node.load(node.jobs(3, window=40 * MIB))
    assert node.checkpoints_read < 1.01
    assert max(used) <= 40 * MIB


def test_head_start_flows_into_the_window(node):
    flags = ["--sidecar", "--listen", f"127.0.0.1:{free_port()}", "--head-start", WINDOW]
    command = [MODELSTAGE, "fetch", node.staged.manifest.source, node.staged.path, "--state-dir", node.memory]
    with (
        Process([*command, *flags], env=node.relay.env) as sidecar,
        sampling(lambda: bytes_in(node.window)) as used,
    ):
        ahead = sidecar.wait_for_event("head_start_filled")["bytes"]
        node.load(node.jobs(3))
    assert node.bytes_from("head_start") == 3 * ahead > 2 * WINDOW
    assert node.checkpoints_read < 1.05
    assert max(used) <= WINDOW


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


def test_a_rank_that_does_not_come_is_given_up(node):
    *present, late = node.jobs(3, timeout=4)
    results = node.load(present)
    assert any(event["late"] == 1 for result in results for event in result.named("ranks_left_behind"))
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
    assert bytes_in(node.window) == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cached", [False, True], ids=["window", "cache"])
def test_killing_participants_at_random_points_harms_no_other(seed, cached, node):
    chance, more = random.Random(seed), {"node_cache": node.cache} if cached else {}
    node.relay.link = Link(70e6)
    flags = ["--sidecar", "--listen", f"127.0.0.1:{free_port()}", "--head-start", WINDOW]
    flags += ["--state-dir", node.memory, *(["--node-cache", node.cache] if cached else [])]
    command = [MODELSTAGE, "fetch", node.staged.manifest.source, node.staged.path, *flags]
    with Process(command, env=node.relay.env | ROOM) as sidecar:
        sidecar.wait_for_event("head_start")
        threading.Timer(chance.uniform(0, 0.6), sidecar.stop, [signal.SIGKILL]).start()
        with start_ranks(node.jobs(4, timeout=8, **more)) as ranks:
            victims = chance.sample(ranks, 2)
            for victim, at in zip(victims, sorted(chance.sample(range(len(node.crcs) - 40), 2)), strict=True):
                wait_until(lambda: victim.delivered >= at)  # noqa: B023
                victim.process.kill()
            assert [rank.wait()["crcs"] for rank in ranks if rank not in victims] == [node.crcs] * 2
    assert node.checkpoints_read < 2
    # The container starts again, on what the killed ones left.
    node.relay.link, node.relay.requests[:] = Link(), []
    node.load(node.jobs(4, **more))
    assert node.checkpoints_read < (0.01 if cached else 1.05)
    assert bytes_in(node.window) == 0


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


@pytest.mark.parametrize("verify", ["auto", "require"])
def test_damage_that_one_rank_reads_reaches_none(verify, node_with, wide_files):
    node = node_with(sealed(wide_files))
    chosen = reads_byte(node.staged.main_shards[1], 5 * MIB)
    flip = node.relay.inject(
        flip_in_transit(5 * MIB), when=lambda r: faults.from_streamer(r) and chosen(r), times=1
    )
    node.load(node.jobs(3, verify=verify))
    assert (flip.hits, node.status.retries) == (1, {"content_mismatch": 3})
    assert node.status.integrity[0].verified_bytes == 3 * node.size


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


def test_two_pipeline_stages_of_two_ranks_each_keep_to_their_part_of_the_window(node):
    stages = [[name for name in node.crcs if int(name.split(".")[2]) // 2 == stage] for stage in range(2)]
    jobs = [
        dataclasses.replace(job, only=stages[n // 2]) for n, job in enumerate(node.jobs(4, window=24 * MIB))
    ]
    node.relay.link = Link(100e6)
    with start_ranks(jobs) as ranks:
        for job, rank in zip(jobs, ranks, strict=True):
            assert rank.wait()["crcs"] == {name: node.crcs[name] for name in job.only}
    assert node.checkpoints_read < 1.1


def test_with_no_room_each_reads_for_itself_and_says_so(node):
    results = node.load(node.jobs(2, window=MIB))
    assert all("each rank reads for itself" in result.named("sharing_off")[0]["why"] for result in results)
    assert 2 <= node.checkpoints_read < 2.01


def test_ranks_that_cannot_write_the_window_take_its_head_start_and_share_through_dev_shm(node):
    window = fill_window(node.folder / "ahead/window", node.staged, node.files, lambda number: number < 8)
    env = node.relay.env | {"MODELSTAGE_HEAD_START_DIR": window.parent}
    script = f"""
from testbed.ranks import *
if __name__ == "__main__":
    job = lambda rank: Job({str(node.staged.path)!r}, dict(os.environ), dict(local_rank=rank, local_ranks=2))
    with start_ranks([job(0), job(1)]) as ranks:
        print(json.dumps([rank.wait()["crcs"] for rank in ranks]), list(Path("/dev/shm").rglob("*.piece")))
"""
    result = run(with_own_folders([Path("/dev/shm")], [sys.executable, "-c", script]), env=env, cwd=ROOT)
    assert result.stdout.strip() == f"{json.dumps([ordered(node)] * 2)} []", result
    assert node.checkpoints_read < 1.05 - bytes_in(window) / node.size < 0.8


def ordered(node):
    return {tensor.name: node.crcs[tensor.name] for read in node.staged.reads() for tensor in read.tensors}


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


def test_four_stages_whose_tensors_outgrow_their_part_of_the_window_wait_for_nobody(node_with):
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


def test_claims_do_not_make_a_volume_seem_larger(node):
    window = Window.at(node.window, 10)
    claims = [window.claim(piece) for piece in cut(node.staged, node.staged.main_shards[0])]
    assert (sum(window.contents().values()) > 20 * MIB, window.held_bytes()) == (True, 0)
    for claim in claims:
        claim.close()


@needs_root
def test_ranks_of_another_user_free_head_start_s_pieces_in_a_volume_s_root(node):
    node.memory.chmod(0o1777)
    window = Options(head_start_dir=node.memory).buffer_dir
    fill_window(window, node.staged, node.files, lambda number: number < 3)
    staged = stage(node.staged.manifest.source, node.memory / "model")
    node.relay.requests.clear()
    jobs = node.jobs(2, head_start_dir=node.memory, window=24 * MIB)
    node.load([dataclasses.replace(job, model=staged.path, uid=1000) for job in jobs])
    assert (node.checkpoints_read < 0.95, bytes_in(window)) == (True, 0)


@needs_root
def test_ranks_that_cannot_free_the_window_read_ahead_for_themselves_and_say_so(node):
    node.memory.chmod(0o1777)
    fill_window(node.window, node.staged, node.files, lambda number: number < 6).chmod(0o1777)
    staged = stage(node.staged.manifest.source, node.memory / "model")
    results = node.load([dataclasses.replace(job, model=staged.path, uid=1000) for job in node.jobs(2)])
    assert any(result.named("window_full") for result in results)
