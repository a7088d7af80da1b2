"""What the node cache keeps, and what it gives up, under its limit."""

import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from modelstage import stage
from modelstage.pieces.layout import cut, shard_entries
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.system.sizes import MIB
from testbed.checkpoints import checkpoint, shard_name
from testbed.evidence import sealed
from testbed.pieces import bytes_in
from testbed.relay import Relay
from tests.fetcher.caching import (
    bytes_on_volume,
    cached_share,
    copy_files,
    fill_cache,
    opened,
    piece_files,
    shards_of,
    with_one_tensor_changed,
)
from tests.fetcher.outcomes import logged

MODEL = checkpoint(shards=2, tensors_per_shard=2, tensor_bytes=MIB)
ROOM = 4 * MIB + MIB // 4
"""For one of them."""


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def models(bucket, tmp_path, setenv):
    setenv(bucket.store.env)
    return lambda count: [stage(bucket.upload(MODEL, f"m{n}"), tmp_path / f"m{n}") for n in range(count)]


def shares(root, models):
    return [cached_share(root, model, MODEL) for model in models]


def test_the_least_recently_used_model_goes(root, models):
    a, b, c, d = every = models(4)
    for model in (a, b, c, a, d):
        fill_cache(root, model, 3 * ROOM)
    assert shares(root, every) == [1, 0, 1, 1]
    fill_cache(root, b, 3 * ROOM)
    assert shares(root, every) == [1, 1, 0, 1]


def test_what_a_load_holds_stays_although_it_is_the_oldest(root, models):
    a, b, c = every = models(3)
    with opened(root, 2 * ROOM) as load:
        load.admit(shards_of(fill_cache(root, a, 2 * ROOM)))
        fill_cache(root, b, 2 * ROOM)
        fill_cache(root, c, 2 * ROOM)
        assert shares(root, every) == [1, 0, 1]
        fill_cache(root, b, ROOM // 2)
        assert shares(root, every) == [1, 0, 0]


def test_a_load_that_arrives_during_an_eviction_waits_for_its_end(root, models):
    (model,) = models(1)
    entry, found = shard_entries(fill_cache(root, model).manifest)[0], []
    with opened(root) as evicting, opened(root) as load:
        assert evicting._locks.seize(entry)
        thread = threading.Thread(target=lambda: (load.hold([entry]), found.append(load.names_in([entry]))))
        thread.start()
        thread.join(0.2)
        shutil.rmtree(evicting.path / entry)
        evicting.close()
        thread.join()
    assert found == [set()]


def test_room_that_is_reserved_is_not_given_twice_until_its_writer_is_gone(root, models):
    a, b = models(2)
    with opened(root, 6 * MIB) as writer:
        writer.admit(shards_of(a))
        assert shares(root, [fill_cache(root, b, 6 * MIB)]) == [1 / 4]
    assert shares(root, [fill_cache(root, b, 6 * MIB)]) == [1]


@pytest.mark.parametrize("size", [MIB + 40_000, 3 * MIB + 40_000])
def test_a_model_larger_than_the_cache_keeps_the_same_part_across_starts(size, root, models, caplog):
    (model,) = models(1)
    kept = []
    for _ in range(3):
        stage(model.manifest.source, model.path, node_cache=root, node_cache_size=size)
        kept += shares(root, [model])
        fill_cache(root, model, size)
    assert kept == [0, size // MIB / 4, size // MIB / 4]
    assert bytes_in(root) <= size
    assert logged(caplog, "node_cache_too_small")


def test_small_files_count_towards_the_limit_and_are_evicted(root, bucket, tmp_path, setenv):
    setenv(bucket.store.env)
    files = checkpoint() | {"vocab.txt": b"word\n" * (MIB // 5)}
    for name in "abac":
        stage(bucket.upload(files, name), tmp_path / name, node_cache=root, node_cache_size=3 * MIB)
    manifests = b"".join(map(Path.read_bytes, copy_files(root, "manifest")))
    assert [f'{bucket.uri(name)}"'.encode() in manifests for name in "abc"] == [True, False, True]
    stage(bucket.uri("b"), tmp_path / "b", node_cache=root, node_cache_size=MIB)
    assert len(copy_files(root, "manifest")) == 2  # They were not given up for what cannot fit.


def test_loads_at_once_never_pass_the_limit_or_lose_a_piece(root, models):
    every, size, faults = models(5), 2 * ROOM + MIB, []

    def work(seed):
        rng = random.Random(seed)
        for model in rng.choices(every, k=8):
            with opened(root, size) as load:
                load.admit(shards_of(model))
                had = [piece for each in shards_of(model) for piece in each if load.has(piece)]
                fill_cache(root, model, size)
                with load._locks.alone():
                    # One walk may count an evicted entry, and then the pieces that have taken its room.
                    if (used := min(bytes_in(root) for _ in range(3))) > size:
                        faults.append(used)
                faults.extend(piece for piece in had if not load.is_sound(piece))
        faults.append(None)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert faults == [None] * 3
    assert 0 < sum(shares(root, every)) < 3


def test_the_same_key_and_etag_in_two_stores_are_two_objects(root, models, bucket, tmp_path):
    (ours,) = models(1)
    with Relay(bucket.store) as other:
        theirs = stage(ours.manifest.source, tmp_path / "theirs", endpoint_url=other.endpoint)
    assert theirs.manifest.shards == ours.manifest.shards
    assert shares(root, [fill_cache(root, ours), theirs]) == [1, 0]


@pytest.fixture
def versions(bucket, tmp_path, setenv):
    """Two sealed ones, which differ in one tensor of four, and their files."""
    setenv(bucket.store.env)
    both = sealed(MODEL), with_one_tensor_changed(MODEL, shard_name(1, 2), 5000)
    return [(stage(bucket.upload(each, f"v{n}"), tmp_path / f"v{n}"), each) for n, each in enumerate(both)]


def test_a_piece_that_versions_share_counts_once(root, versions):
    for staged, _ in versions:
        fill_cache(root, staged, ROOM + MIB)
    assert [cached_share(root, *version) for version in versions] == [1, 1]
    assert 5 * MIB < bytes_on_volume(root) <= ROOM + MIB


@pytest.mark.parametrize("older", [0, 1])
def test_evicting_one_version_takes_nothing_from_the_other(older, root, versions, models):
    for number in (0, 1, 1 - older):
        fill_cache(root, versions[number][0])
    (other,) = models(1)
    fill_cache(root, other, 2 * ROOM)
    assert not piece_files(root, versions[older][0])[0].exists()
    assert (cached_share(root, *versions[1 - older]), shares(root, [other])) == (1, [1])
    assert bytes_on_volume(root) <= 2 * ROOM


def test_a_new_version_fits_where_the_old_one_was(root, versions):
    for staged, files in versions:
        assert cached_share(root, fill_cache(root, staged, ROOM), files) == 1
        assert bytes_on_volume(root) <= ROOM


def test_loads_with_and_without_the_list_keep_the_limit_between_them(root, versions):
    staged, size = fill_cache(root, versions[0][0]), ROOM + MIB
    by_place = [cut(prove(staged, Policy(verify=False)), path) for path in staged.main_shards]
    with opened(root, size) as load:
        load.admit(by_place)
        assert sum(piece.size for pieces in by_place for piece in pieces if load.takes(piece)) == MIB


def test_equal_tensors_of_a_shard_are_kept_once(root, bucket, tmp_path, setenv):
    setenv(bucket.store.env)
    path = shard_name(1, 2)
    files = sealed(MODEL | {path: MODEL[path][: -2 * MIB] + bytes(2 * MIB)})
    staged = stage(bucket.upload(files), tmp_path / "model")
    assert cached_share(root, fill_cache(root, staged, ROOM - MIB), files) == 1
    assert bytes_on_volume(root) <= ROOM - MIB


def test_processes_that_evict_at_once_all_go_on_writing(root):
    script = """if True:
        import pathlib, sys
        from modelstage.pieces.cache import NodeCache
        print(flush=True)
        sys.stdin.read()
        for number in range(150):
            cache, entry = NodeCache(pathlib.Path(sys.argv[1]), 1 << 20, 10), f"{sys.argv[2]}{number:06}"
            cache.hold([entry])
            assert cache.reserve({entry: 1 << 18}) == {entry: 1 << 18}, cache.failure
            for piece in range(20):
                (cache.path / entry / f"{entry}-{piece}-8000.piece").touch()
            cache.close()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script, root, "a"], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", script, root, "b"], **pipes) as other,
    ):
        for process in (one, other):
            process.stdout.readline()
        for process in (one, other):
            process.stdin.close()
    assert (one.returncode, other.returncode) == (0, 0)
    assert len(os.listdir(root / "format-1")) < 10
