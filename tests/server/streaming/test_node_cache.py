"""Streams fill the node cache and read it. It may cost time, but never the load or a right weight."""

import dataclasses
import re
import subprocess
import tempfile
import zlib
from pathlib import Path

import pytest

from modelstage import ModelstageError, stage
from modelstage.system.sizes import MIB
from modelstage_vllm import stream_weights
from testbed import faults
from testbed.checkpoints import checkpoint, shard, small_files
from testbed.evidence import digest, flipped, sealed, upload_with_crc
from testbed.link import Link
from testbed.pieces import bytes_in
from testbed.process import MODELSTAGE, Process, free_port, wait_until
from testbed.ranks import crcs_of, start_rank, start_ranks
from tests.fetcher.caching import forge, reads_weights, shards_of, stale_answer
from tests.fetcher.confinement import needs_root
from tests.server.streaming.conftest import ROOM

# A load then claims at most 8 MiB at once, whatever the machine, and can look past the claims of others.
FEW_AT_ONCE = {
    "RUNAI_STREAMER_OBJ_CONCURRENCY": 1,
    "RUNAI_STREAMER_S3_MAX_INFLIGHT_MIB": 8,
    "RUNAI_STREAMER_MEMORY_LIMIT": 64 * MIB,
}


def streamed(node, **options):
    tensors = stream_weights(
        node.staged.path, **{"node_cache": node.cache, "state_dir": node.memory} | options
    )
    return {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in tensors}


def read_by(node, **options):
    """How much of the checkpoint a right load takes from the store."""
    node.relay.requests.clear()
    assert streamed(node, **options) == node.crcs
    return node.checkpoints_read


def pieces_in(folder):
    return sorted(path for path in folder.rglob("*.piece") if path.stat().st_size > MIB)


@pytest.fixture
def filled(node):
    assert 1 <= read_by(node) < 1.01
    return node


def test_one_copy_serves_a_restart_with_any_number_of_ranks(filled):
    assert read_by(filled) < 0.001
    assert (filled.bytes_from("cache"), filled.bytes_from("store")) == (filled.size, 0)
    filled.load(filled.jobs(3, node_cache=filled.cache))
    assert filled.checkpoints_read < 0.001
    assert filled.bytes_from("cache") == 3 * filled.size


@needs_root
@pytest.mark.parametrize("seal", [dict, sealed], ids=["no list", "list"])
def test_three_pods_of_different_users_fetch_each_piece_once(seal, node_with, wide_files):
    node = node_with(seal(wide_files))
    users = {1000, 1001, 1002}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)

        def owners():
            return {path.stat().st_uid for path in folder.glob("format-*/*/*.piece")}

        staged = stage(node.staged.manifest.source, folder / "model")
        job = dataclasses.replace(node.job(), model=staged.path, options={"node_cache": folder})
        job = dataclasses.replace(job, env=job.env | FEW_AT_ONCE)
        # Or the load that starts first might fetch everything.
        all_have_claimed = faults.first(lambda: wait_until(lambda: owners() == users))
        node.relay.inject(all_have_claimed, when=reads_weights)
        node.relay.requests.clear()
        node.load([dataclasses.replace(job, uid=user) for user in users])
        assert owners() == users
    assert 1 <= node.checkpoints_read < 1.05


def test_a_model_that_is_larger_than_the_cache_gains_from_the_part_that_fits(node):
    assert 1 <= read_by(node, node_cache_size=node.size // 2) < 1.01
    for _ in range(2):
        assert 0.5 <= read_by(node, node_cache_size=node.size // 2) < 0.55
        assert bytes_in(node.cache) <= node.size // 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: flipped(data, 1000),
        lambda data: data[:-100],
        lambda data: bytes(len(data)),
        lambda _: b"",
    ],
    ids=["flipped", "short", "zeros", "empty"],
)
def test_a_damaged_piece_is_fetched_again_and_mended(damage, filled):
    victim = pieces_in(filled.cache)[5]
    victim.write_bytes(damage(victim.read_bytes()))
    assert 0.005 < read_by(filled) < 0.05
    assert read_by(filled) < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [3, 600])
def test_a_slow_volume_is_waited_for_and_one_that_hangs_is_named(seconds, filled, setenv, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, time
pauses, preadv = iter([{seconds}]), os.preadv
os.preadv = lambda *arguments: time.sleep(next(pauses, 0)) or preadv(*arguments)
""")
    setenv({"PYTHONPATH": tmp_path})
    if seconds < 10:
        assert read_by(filled, timeout=1) < 0.001
    else:
        with pytest.raises(ModelstageError, match=rf"^store_stalled: .*{filled.cache}.* has hung for 10 s"):
            streamed(filled, timeout=1)


def test_a_directory_in_a_pieces_place_is_cleared_away(filled):
    victim = pieces_in(filled.cache)[5]
    victim.unlink()
    (victim / "folder").mkdir(parents=True)
    assert 0.005 < read_by(filled) < 0.05
    assert victim.is_file()


def test_a_gateways_stale_answer_is_neither_loaded_nor_kept(node):
    path = node.staged.main_shards[1]
    stale = stale_answer(bytes(len(node.files[path])))
    rule = node.relay.inject(stale, when=lambda r: reads_weights(r) and path in r.path, times=1)
    assert (read_by(node) >= 1, rule.hits) == (True, 1)
    assert read_by(node) < 0.001


def test_a_piece_under_another_s_name_is_not_believed(filled):
    first, second, *_ = (path for path in pieces_in(filled.cache) if path.stat().st_size > 2 * MIB)
    second.write_bytes(first.read_bytes())
    assert 0.005 < read_by(filled) < 0.05


@pytest.mark.parametrize("demanded", [False, True])
def test_a_forged_piece_fails_the_digest_list_and_leaves_the_cache(demanded, node_with, wide_files):
    node = node_with(sealed(wide_files))
    options = {"expect_digest": digest(wide_files)} if demanded else {}
    read_by(node, **options)
    forge(node.cache, shards_of(node.staged)[1][0])
    assert 0.005 < read_by(node, **options) < 0.05
    assert node.status.retries == {"content_mismatch": 1}
    assert read_by(node, **options) < 0.001
    assert not node.status.retries


@needs_root
@pytest.mark.parametrize("change", ["ro", "size=60m"], ids=["read-only", "full"])
def test_a_volume_that_cannot_be_written_costs_only_time(change, node):
    node.cache.mkdir()
    node.relay.link = Link(100e6)
    subprocess.run(["mount", "-t", "tmpfs", "none", node.cache], check=True)
    try:
        if change == "ro":
            read_by(node, node_cache_size=node.size // 2)
            # It is busy until the reader has ended.
            wait_until(lambda: not subprocess.run(["mount", "-o", "remount,ro", node.cache]).returncode, 10)
        else:  # Once room is reserved, as when another program fills the disk.
            shrink = faults.first(lambda: subprocess.run(["mount", "-o", f"remount,{change}", node.cache]))
            node.relay.inject(shrink, when=reads_weights)
        node.relay.requests.clear()
        results = node.load(node.jobs(2, node_cache=node.cache))
    finally:
        subprocess.run(["umount", "--lazy", node.cache], check=True)
    assert any(result.named("node_cache_unwritable") for result in results)
    assert node.checkpoints_read < (0.6 if change == "ro" else 1.5)


def test_eviction_leaves_a_running_load_alone(filled, bucket, tmp_path):
    other = checkpoint(shards=2, tensors_per_shard=4, tensor_bytes=MIB)
    staged = stage(bucket.upload(other, "other"), tmp_path / "other")
    options = {"node_cache": filled.cache, "node_cache_size": filled.size}
    tensors = stream_weights(filled.staged.path, **options)
    found = dict([next(tensors)])
    with start_rank(dataclasses.replace(filled.job(), model=staged.path, options=options)) as rank:
        assert rank.wait()["crcs"] == crcs_of(other)
    filled.relay.requests.clear()
    found |= dict(tensors)
    assert {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in found.items()} == filled.crcs
    assert filled.checkpoints_read < 0.001


def test_nothing_of_a_replaced_shard_is_kept_under_the_old_version(node, bucket):
    path = node.staged.main_shards[-1]
    other = node.files[path][: 10 * MIB] + bytes(len(node.files[path]) - 10 * MIB)
    replace = faults.first(lambda: bucket.put(f"model/{path}", other))
    node.relay.inject(replace, when=reads_weights)
    with pytest.raises(ModelstageError, match=r"^source_changed"):
        streamed(node)
    node.relay.heal()
    bucket.put(f"model/{path}", node.files[path])
    assert read_by(node) > 0.2


def test_ranks_load_from_a_complete_cache_while_the_store_is_down(filled):
    filled.relay.down()
    results = filled.load(filled.jobs(2, node_cache=filled.cache))
    assert sum(len(result.named("store_outage")) for result in results) == 1
    assert filled.status.outage


def test_a_piece_that_is_damaged_in_an_outage_waits_for_the_store(filled):
    victim = pieces_in(filled.cache)[5]
    victim.write_bytes(flipped(victim.read_bytes(), 1000))
    filled.relay.down()
    with start_ranks(filled.jobs(1, node_cache=filled.cache)) as (rank,):
        wait_until(lambda: rank.result().named("piece_unusable"))
        filled.relay.up()
        assert rank.wait()["crcs"] == filled.crcs


def test_an_incomplete_cache_does_not_hide_an_outage(filled):
    pieces_in(filled.cache)[5].unlink()
    filled.relay.down()
    with pytest.raises(ModelstageError, match=r"^store_unreachable"):
        streamed(filled, timeout=1)


@pytest.mark.parametrize("is_whole", [True, False])
def test_in_an_outage_a_crc_needs_also_the_pieces_that_no_rank_wants(is_whole, minio, node_with, bucket):
    node = node_with(small_files() | {"model.safetensors": shard("abcdefgh", tensor_bytes=9 * MIB)})
    node.staged = stage(upload_with_crc(bucket, node.files, "crc32"), node.folder / "with-crc")
    assert streamed(node) == node.crcs
    if not is_whole:
        max(pieces_in(node.cache), key=lambda path: int(re.findall(r"(\d+)-\d+", path.name)[-1])).unlink()
    node.relay.down()
    with start_rank(dataclasses.replace(node.job(node_cache=node.cache, timeout=1), only=["a"])) as rank:
        rank.process.join(60)
        assert bool(rank.result().named("store_outage")) == is_whole
        if is_whole:
            assert rank.wait()["crcs"] == {"a": node.crcs["a"]}
        else:
            assert rank.result().reason == "store_unreachable"


def test_refused_credentials_are_no_outage(filled):
    filled.relay.inject(faults.error(403, "AccessDenied"))
    with pytest.raises(ModelstageError, match=r"^access_denied"):
        streamed(filled, timeout=2)


@pytest.mark.parametrize("cause", ["slow disk", "skipped tensors"])
def test_what_a_load_left_out_is_fetched_after_it(cause, node, setenv, tmp_path):
    flags = ["--sidecar", "--listen", f"127.0.0.1:{free_port()}", "--head-start", 0]
    flags += ["--state-dir", node.memory, "--node-cache", node.cache]
    command = [MODELSTAGE, "fetch", node.staged.manifest.source, node.staged.path, *flags]
    with Process(command, env=node.relay.env | ROOM) as sidecar:
        wait_until(lambda: len(list(node.cache.rglob(".reserved"))) >= 4, process=sidecar)
        if cause == "slow disk":  # As the reader's process sees it.
            (tmp_path / "sitecustomize.py").write_text(
                "from modelstage.system import resources\nresources.writes_are_piling_up = lambda: True"
            )
            setenv(node.env | {"PYTHONPATH": tmp_path})
            assert streamed(node) == node.crcs
        else:
            job = dataclasses.replace(node.job(node_cache=node.cache), only=sorted(node.crcs)[:-12])
            with start_rank(job) as rank:
                rank.wait()
        sidecar.wait_for_event("node_cache_top_up")
        wait_until(lambda: bytes_in(node.cache) > node.size, process=sidecar)
    assert read_by(node) < 0.03
