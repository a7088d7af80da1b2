"""Caches and state are for their owner and its group, whatever the umask and the folder around them."""

import os
import stat

import pytest

from modelstage import stage
from modelstage.options import Options
from modelstage.pieces.cache import NodeCache
from modelstage_vllm.engine.header_cache import open_cached
from testbed.checkpoints import checkpoint, write_files
from testbed.pieces import fill_head_start
from testbed.process import MODELSTAGE, modelstage, run
from tests.fetcher.confinement import as_user, needs_root
from tests.server.warm_cache.test_cache import Replica


@pytest.fixture(params=[0o000, 0o077], ids=["umask 0", "umask 77"])
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume").chmod(0o1777)
    return tmp_path / "volume"


@pytest.fixture(params=["the volume", "a new folder"])
def named(request, volume):
    """What the user gives as the option."""
    return volume if request.param == "the volume" else volume / "new"


@pytest.fixture
def source(tmp_path):
    return write_files(checkpoint(), tmp_path / "source")


def open_to_others(paths):
    paths = list(paths)
    assert paths
    return [path for path in paths if path.stat().st_mode & stat.S_IRWXO]


def closed_to_the_group(paths):
    return [path for path in paths if not path.stat().st_mode & stat.S_IRGRP]


def prefetch(uri, cache):
    return ["prefetch", uri, "--node-cache", cache, "--node-cache-size", "1Gi"]


def test_a_node_cache(uri, bucket, named, volume, umask):
    assert modelstage(*prefetch(uri, named), env=bucket.store.env, umask=umask).code == 0
    assert list(volume.rglob("*.piece"))
    assert open_to_others(volume.rglob("*")) == closed_to_the_group(volume.rglob("*")) == []


def test_a_state_directory(source, named, volume, dest, umask):
    assert modelstage("fetch", source, dest, "--state-dir", named, umask=umask).code == 0
    open_cached(dest, named)
    assert open_to_others(volume.rglob("*")) == closed_to_the_group(volume.rglob("*")) == []


def test_a_head_start_folder(source, named, volume, dest, umask):
    fill_head_start(Options(head_start_dir=named).head_start_folder, stage(source, dest), checkpoint())
    assert open_to_others(volume.rglob("*")) == closed_to_the_group(volume.rglob("*")) == []


def test_a_cache_directory_with_staged_models_and_code(source, named, volume, tmp_path, umask):
    staged = stage(source, cache_dir=named)
    Replica(staged, str(tmp_path / "shared"), tmp_path / "publisher").serve()
    assert Replica(staged, str(tmp_path / "shared"), named).result == "hit"
    assert open_to_others([*volume.iterdir(), *named.iterdir(), *named.glob("warm/**/*")]) == []


def test_a_staged_directory_is_readable_by_all_but_not_writable(source, volume, umask):
    write_files({"1_Pooling/config.json": b"{}"}, source)
    stage(source, volume / "model")
    assert {stat.S_IMODE(path.stat().st_mode) for path in volume.rglob("*")} == {0o664, 0o775}


def test_a_node_cache_that_was_left_open_is_closed_and_still_used(uri, bucket, volume):
    assert modelstage(*prefetch(uri, volume), env=bucket.store.env).code == 0
    for path in volume.rglob("*"):
        path.chmod(0o2777 if path.is_dir() else 0o644)  # As 0.2.0 made them here.
    NodeCache(volume, None, 10).close()
    assert open_to_others(volume.iterdir()) == []
    assert '"fetched_bytes": 0' in modelstage(*prefetch(uri, volume), env=bucket.store.env).stdout


@needs_root
def test_two_users_of_one_group_share_a_cache_and_a_state_directory(uri, bucket, named, volume):
    def run_as(uid, *arguments):
        result = run([*as_user(uid, 2000), MODELSTAGE, *arguments], env=bucket.store.env, umask=0o077)
        assert (result.code, [event for event in result.events if event["level"] != "info"]) == (0, [])
        return result

    other = bucket.store.bucket().upload(checkpoint(seed=3))
    run_as(1001, *prefetch(uri, named))
    assert '"fetched_bytes": 0' in run_as(1002, *prefetch(uri, named)).stdout
    run_as(1002, *prefetch(other, named))
    for uid in (1001, 1002):
        run_as(uid, "fetch", uri, volume / "model", "--state-dir", volume / "state")
        assert {path.stat().st_uid for path in (volume / "state").iterdir()} == {uid}
