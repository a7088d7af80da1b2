"""With a digest list, the node cache knows pieces by their content, wherever that is stored."""

import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from modelstage import stage
from modelstage.system.sizes import MIB
from modelstage_vllm import stream_weights
from testbed.checkpoints import checkpoint, hash_tensors, read_files, shard_name, tensor_hashes
from testbed.evidence import digest, flipped, sealed
from testbed.pieces import pieces_of
from testbed.process import ROOT, modelstage
from testbed.ranks import Job, crcs_of, start_rank
from testbed.relay import Relay
from tests.fetcher.caching import bytes_on_volume, fill_cache, reads_weights, with_one_tensor_changed
from tests.fetcher.confinement import needs_root
from tests.server.streaming.conftest import ROOM

SIZE, SHARD, OFFSET = 12 * MIB, shard_name(2, 3), 2 * MIB + 5000
OLD = sealed(checkpoint(shards=3, tensors_per_shard=4, tensor_bytes=MIB))
NEW = with_one_tensor_changed(OLD, SHARD, OFFSET)


@pytest.fixture
def cache(bucket, relay, setenv, tmp_path):
    """It has the old version."""
    setenv(relay.env | ROOM)
    fill_cache(tmp_path / "cache", stage(bucket.upload(OLD), tmp_path / "first"))
    return tmp_path / "cache"


def fetched_by_load(relay, cache, uri, files, **options):
    """The bytes of weights that a right load takes from the store."""
    relay.requests.clear()
    with tempfile.TemporaryDirectory() as folder:
        stage(uri, folder, node_cache=cache, **options)
        assert hash_tensors(stream_weights(folder, node_cache=cache, **options)) == tensor_hashes(files)
    return relay.bytes_sent(reads_weights)


def test_a_copy_in_another_folder_or_bucket_costs_no_download(cache, bucket, relay):
    for uri in (bucket.upload(OLD, "promoted"), bucket.store.bucket().upload(OLD)):
        assert fetched_by_load(relay, cache, uri, OLD) == 0
    assert bytes_on_volume(cache) < SIZE + MIB // 2


@pytest.mark.parametrize("size", [pytest.param(100 * SIZE, marks=pytest.mark.slow), SIZE * 6 // 5])
def test_a_new_version_costs_only_its_changed_tensors(size, cache, bucket, relay):
    uri = bucket.upload(NEW, "new")
    assert fetched_by_load(relay, cache, uri, NEW, node_cache_size=size) == MIB
    assert SIZE + MIB < bytes_on_volume(cache) < SIZE + MIB + MIB // 2
    assert fetched_by_load(relay, cache, uri, NEW, node_cache_size=size) == 0
    assert fetched_by_load(relay, cache, bucket.uri("model"), OLD, node_cache_size=size) == 0


def test_a_copy_whose_weights_were_never_read_starts_in_an_outage(cache, bucket, relay, tmp_path):
    uri = bucket.upload(OLD, "promoted")
    stage(uri, tmp_path / "small files", node_cache=cache)
    relay.down()
    assert fetched_by_load(relay, cache, uri, OLD, expect_digest=digest(OLD), timeout=0.5) == 0


@needs_root
def test_a_copy_is_served_by_a_read_only_cache(cache, bucket, relay):
    subprocess.run(["mount", "--bind", "-o", "ro", cache, cache], check=True)
    try:
        assert fetched_by_load(relay, cache, bucket.upload(NEW, "new"), NEW) == MIB
    finally:
        subprocess.run(["umount", "--lazy", cache], check=True)


@needs_root
def test_another_users_copy_costs_no_download_and_outlives_the_first(bucket, relay, setenv):
    setenv(relay.env)
    with tempfile.TemporaryDirectory() as name:
        cache = Path(name)
        cache.chmod(0o777)

        def fetched_by(uid, folder):
            staged = stage(bucket.upload(OLD, folder), cache / folder)
            relay.requests.clear()
            with start_rank(Job(staged.path, relay.env | ROOM, {"node_cache": cache}, uid=uid)) as rank:
                assert rank.wait()["crcs"] == crcs_of(OLD)
            return relay.bytes_sent(reads_weights)

        assert fetched_by(1000, "first") == SIZE
        entries = list(cache.glob("format-1/*/"))
        assert fetched_by(1001, "copy") == 0
        for entry in filter(Path.is_dir, entries):
            shutil.rmtree(entry)
        assert len(list(cache.rglob("2-*.piece"))) == 12


def test_without_verification_a_stale_list_brings_no_other_versions_bytes(cache, bucket, relay):
    changed = OLD | {SHARD: flipped(OLD[SHARD], OFFSET)}
    for folder in ("copy", "model"):
        assert fetched_by_load(relay, cache, bucket.upload(changed, folder), changed, verify="off") >= MIB
    assert fetched_by_load(relay, cache, bucket.upload(OLD, "sound"), OLD) == 0


@pytest.mark.parametrize("number", [1, 2])
def test_a_frozen_cache_is_used_with_and_without_its_store(number, default_store, setenv, tmp_path):
    """`prefetch` wrote them, for a sealed model. Never write them again. The port is part of an identity."""
    with tarfile.open(ROOT / f"tests/fetcher/pieces/pieces-format-{number}.tar.xz") as sample:
        sample.extractall(tmp_path, filter="data")
    files, cache = read_files(tmp_path / "model"), tmp_path / "cache"
    uri = default_store.bucket(f"pieces-{number}").upload(files)
    with Relay(default_store, port=14890 + number) as relay:
        setenv(relay.env | ROOM)
        pieces = pieces_of(stage(uri, tmp_path / "staged"), "model.safetensors")
        assert pieces[0].size != pieces[0].by_place[0].size  # Its small tensors are cut in two ways.
        assert len(list(cache.rglob("2-*.piece"))) == (len(pieces) if number == 2 else 0)
        relay.down()
        assert fetched_by_load(relay, cache, uri, files, expect_digest=digest(files), timeout=0.5) == 0
        relay.up()
        assert fetched_by_load(relay, cache, uri, files) == 0
        assert (
            '"fetched_bytes": 0'
            in modelstage("prefetch", uri, "--node-cache", cache, env=relay.env | ROOM).stdout
        )

        largest = max(cache.rglob("*.piece"), key=lambda path: path.stat().st_size)
        largest.write_bytes(flipped(largest.read_bytes(), 1000))
        assert 0 < fetched_by_load(relay, cache, uri, files) < len(files["model.safetensors"])
        assert fetched_by_load(relay, cache, uri, files) == 0
