"""`modelstage prefetch`, alone, beside others, and on volumes and stores that fail."""

import contextlib
import json
import os
import random
import signal
import sys
import threading

import pytest

from modelstage import stage
from modelstage.system.sizes import MIB
from testbed import faults
from testbed.checkpoints import checkpoint, shard_name, write_files
from testbed.evidence import digest, flip_in_transit, flipped, reads_byte, sealed, upload_with_crc
from testbed.link import Link
from testbed.pieces import bytes_in
from testbed.process import (
    MODELSTAGE,
    Process,
    free_port,
    http,
    modelstage,
    run,
    start_modelstage,
    wait_for_http,
    wait_until,
)
from testbed.procfs import descendants, is_gone
from testbed.signatures import key_pair
from tests.fetcher.caching import (
    bytes_on_volume,
    cached_share,
    copy_files,
    fill_cache,
    flip,
    forge,
    piece_files,
    reads_weights,
    shards_of,
    stale_answer,
    with_one_tensor_changed,
)
from tests.fetcher.confinement import as_user, needs_root, with_mounts
from tests.fetcher.outcomes import on_disk, staged_form

MODEL = checkpoint(shards=3, tensors_per_shard=4, tensor_bytes=MIB)
SIZE, SHARD, OFFSET = 12 * MIB, shard_name(2, 3), 2 * MIB + 5000


@pytest.fixture
def files():
    return MODEL


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def arguments(cache):
    return lambda *more: ["prefetch", "--node-cache", cache, "--node-cache-size", "1Gi", *more]


@pytest.fixture
def prefetch(arguments, relay, setenv):
    setenv(relay.env)
    return lambda *more: modelstage(*arguments(*more), env=relay.env)


@pytest.fixture
def share(cache, dest):
    return lambda uri, files=MODEL: cached_share(cache, stage(uri, dest), files)


def printed(result):
    assert result.code == 0, result
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_it_leaves_all_that_a_start_needs_and_pins_only_the_first_model(
    bucket, relay, prefetch, share, cache, tmp_path
):
    other = sealed(checkpoint(seed=1))
    uris = bucket.upload(sealed(MODEL)), bucket.upload(other, "other")
    first, second = printed(prefetch(*uris, "--expect-digest", digest(MODEL)))
    assert first.items() >= dict.fromkeys(["bytes", "fetched_bytes", "verified_bytes"], SIZE).items()
    assert (first["digest"], second["digest"]) == (digest(MODEL), digest(other))
    assert len(list(filter(reads_weights, relay.requests))) == 6  # Neighbouring pieces share a request.
    assert (share(uris[0]), share(uris[1], other)) == (1, 1)
    relay.down()
    staged = stage(uris[0], tmp_path / "pod", node_cache=cache, expect_digest=digest(MODEL), timeout=0.1)
    assert on_disk(staged.path) == staged_form(sealed(MODEL))


@pytest.mark.slow
def test_it_imports_no_ml_stack(uri, relay, arguments):
    result = run([sys.executable, "-X", "importtime", "-m", "modelstage", *arguments(uri)], env=relay.env)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.code, "aiohttp" in imported) == (0, True)
    assert not imported & {"torch", "numpy", "vllm", "runai_model_streamer"}


def test_a_second_run_fetches_only_what_is_missing_or_damaged(uri, cache, prefetch, share, dest):
    pieces = piece_files(cache, fill_cache(cache, stage(uri, dest)))
    pieces[0].unlink()
    flip(pieces[2], 1000)
    os.truncate(pieces[5], 1000)
    pieces[8].write_bytes(pieces[9].read_bytes())
    pieces[11].unlink()
    (pieces[11] / "folder").mkdir(parents=True)
    (line,) = printed(prefetch(uri))
    assert (line["fetched_bytes"], line["verified_bytes"], share(uri)) == (5 * MIB, 0, 1)


@pytest.mark.parametrize("evidence", ["list", pytest.param("crc64nvme", marks=pytest.mark.slow)])
def test_damage_on_the_way_is_fetched_again(evidence, minio, bucket, relay, prefetch, share):
    uri = bucket.upload(sealed(MODEL)) if evidence == "list" else upload_with_crc(bucket, MODEL, evidence)
    rule = relay.inject(flip_in_transit(OFFSET), when=reads_byte(SHARD, OFFSET), times=1)
    assert (printed(prefetch(uri))[0]["verified_bytes"], rule.hits, share(uri)) == (SIZE, 1, 1)


def test_a_copy_costs_no_download_and_a_new_version_only_its_changes(bucket, relay, prefetch, share, cache):
    old, new = sealed(MODEL), with_one_tensor_changed(MODEL, SHARD, OFFSET)
    uris = bucket.upload(old), bucket.upload(old, "copy"), bucket.store.bucket().upload(old)
    size = SIZE * 6 // 5
    lines = printed(prefetch(*uris, bucket.upload(new, "new"), "--node-cache-size", size))
    assert [line["fetched_bytes"] for line in lines] == [SIZE, 0, 0, MIB]
    assert [line["verified_bytes"] for line in lines] == [SIZE] * 4
    assert relay.bytes_sent(reads_weights) == SIZE + MIB < bytes_on_volume(cache) <= size
    assert [*map(share, uris), share(bucket.uri("new"), new)] == [1] * 4


def test_a_forged_piece_is_mended_and_costs_only_itself(bucket, prefetch, share, cache, dest):
    first = fill_cache(cache, stage(bucket.upload(sealed(MODEL)), dest))
    for piece in shards_of(first)[1][::2]:
        forge(cache, piece)
    copy = bucket.upload(sealed(MODEL), "copy")
    (line,) = printed(prefetch(copy))
    assert (line["fetched_bytes"], line["verified_bytes"], share(copy)) == (2 * MIB, SIZE, 1)


def test_a_gateways_stale_answer_is_not_kept(uri, relay, prefetch, share):
    def chosen(request):
        return reads_weights(request) and SHARD in request.path

    rule = relay.inject(stale_answer(bytes(len(MODEL[SHARD]))), when=chosen, times=1)
    assert printed(prefetch(uri))
    assert (rule.hits, share(uri)) == (1, 1)


def test_damage_in_the_store_is_named_and_not_kept(bucket, prefetch, share):
    uri = bucket.upload(sealed(MODEL) | {SHARD: flipped(MODEL[SHARD], OFFSET)})
    result = prefetch(uri)
    assert (result.code, result.reason, result.named("failed")[0]["path"]) == (4, "content_mismatch", SHARD)
    assert share(uri) < 1


@pytest.mark.slow
def test_a_checksum_of_unequal_parts_is_no_damage(minio, bucket, prefetch, share):
    files = checkpoint(shards=1, tensors_per_shard=1, tensor_bytes=18 * MIB)
    uri = upload_with_crc(bucket, files, "composite", (5 * MIB, 6 * MIB))
    assert (printed(prefetch(uri))[0]["verified_bytes"], share(uri, files)) == (0, 1)


@pytest.mark.slow
def test_demands_are_met_before_anything_is_kept(bucket, prefetch, cache, tmp_path):
    (key, public), (_, stranger) = key_pair(tmp_path, "ours"), key_pair(tmp_path, "theirs")
    uri = bucket.upload(sealed(MODEL, key))
    assert prefetch(uri, "--signed-by", stranger).reason == "signer_untrusted"
    assert prefetch(uri, "--expect-revision", "0" * 8).reason == "revision_mismatch"
    assert prefetch(bucket.upload(MODEL, "bare"), "--verify", "require").reason == "evidence_missing"
    assert not list(cache.rglob("*.piece"))
    assert printed(prefetch(uri, "--signed-by", public))[0]["verified_bytes"] == SIZE


def test_bad_arguments_are_named(cache, tmp_path):
    folder = write_files(checkpoint(), tmp_path / "folder")
    for arguments, reason, words in (
        (["s3://bucket/model"], "bad_setting", "needs --node-cache"),
        (["--node-cache", cache], "bad_setting", "needs a source"),
        ([folder, "--node-cache", cache], "bad_source", "read in place"),
    ):
        result = modelstage("prefetch", *arguments)
        assert (result.code, result.reason, words in result.stderr) == (2, reason, True), result


def test_a_model_that_does_not_fit_fails_and_evicts_no_earlier_one(bucket, prefetch, share, cache):
    uris = bucket.upload(MODEL), bucket.upload(MODEL, "second")
    result = prefetch(*uris, "--node-cache-size", "18Mi")
    assert (result.code, result.reason) == (6, "volume_full"), result
    assert (share(uris[0]), share(uris[1])) == (1, 5 / 12)
    assert bytes_in(cache) <= 18 * MIB


def test_a_sidecar_is_ready_once_all_is_there_and_keeps_it(uri, bucket, relay, arguments, share, cache, dest):
    url, gate = f"http://127.0.0.1:{free_port()}", threading.Event()
    rule = relay.inject(faults.call(lambda: gate.wait(60)), when=reads_weights, times=1)
    with start_modelstage(*arguments(uri, "--sidecar", "--listen", url[7:]), env=relay.env) as process:
        wait_until(lambda: rule.hits, process=process)
        assert (http(f"{url}/healthz")[0], http(f"{url}/readyz")[0]) == (200, 503)
        gate.set()
        wait_for_http(f"{url}/readyz", process=process)
        wait_until(lambda: all(map(is_gone, descendants(process.pid))), what="the workers to end")
        other = stage(bucket.upload(MODEL, "other"), dest)
        fill_cache(cache, other, 14 * MIB)
        assert share(uri) == 1
        assert process.stop().code == 0
    assert cached_share(cache, fill_cache(cache, other, 14 * MIB), MODEL) == 1


@pytest.mark.slow
def test_a_pinned_one_that_restarts_in_an_outage_succeeds(uri, relay, prefetch):
    (first,) = printed(prefetch(uri))
    relay.down()
    result = prefetch(uri, "--expect-revision", first["revision"])
    assert (printed(result), len(result.named("store_outage"))) == ([first | {"fetched_bytes": 0}], 1)


@needs_root
@pytest.mark.slow
def test_users_of_one_group_fetch_each_piece_once_between_them(uri, relay, arguments, share, cache, tmp_path):
    cache.mkdir()
    os.chown(cache, 0, 2000)
    cache.chmod(0o2770)
    gate, env = threading.Event(), relay.env
    relay.inject(faults.call(lambda: gate.wait(60)), when=faults.is_listing)
    relay.link = Link(bytes_per_second=10 * MIB)
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                Process([*as_user(uid, 2000), MODELSTAGE, *arguments(uri)], env=env, umask=0o77)
            )
            for uid in (1001, 1002, 1003)
        ]
        wait_until(lambda: len(relay.requests) >= 3, 60, what="all to have started")
        gate.set()
        fetched = [printed(process.wait())[0]["fetched_bytes"] for process in processes]
    assert (sum(fetched), relay.bytes_sent(reads_weights), share(uri)) == (SIZE, SIZE, 1)
    modes = {(path.stat().st_gid, path.stat().st_mode & 0o7) for path in cache.rglob("*.piece")}
    assert modes == {(2000, 0)}
    assert all(path.stat().st_mode & 0o040 for path in cache.rglob("*.piece"))

    other = relay.store.bucket().upload(MODEL)
    command = [*as_user(1004, 2000), MODELSTAGE, *arguments(other, "--node-cache-size", "13Mi")]
    assert printed(run(command, env=env))
    assert (share(other), share(uri)) == (1, 0)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_killed_writers_cost_only_time(seed, uri, relay, arguments, prefetch, share):
    rng = random.Random(seed)
    for victim in rng.sample(["parent", "worker"], 2):
        cut = faults.stall(rng.randrange(2 * MIB))
        rule = relay.inject(cut, when=reads_weights, times=1)
        with start_modelstage(*arguments(uri), env=relay.env) as process:
            wait_until(lambda rule=rule: rule.hits, process=process)
            workers = descendants(process.pid)
            os.kill(process.pid if victim == "parent" else rng.choice(workers), signal.SIGKILL)
            assert process.wait().reason == (None if victim == "parent" else "memory_too_small")
            wait_until(lambda workers=workers: all(map(is_gone, workers)), what="the workers to end")
        assert share(uri) < 1
    assert printed(prefetch(uri))
    assert share(uri) == 1


@pytest.mark.slow
def test_a_frozen_worker_is_named(uri, relay, arguments, prefetch, share):
    gate = threading.Event()
    rule = relay.inject(faults.call(lambda: gate.wait(60)), when=reads_weights)
    with start_modelstage(*arguments(uri, "--timeout", 8), env=relay.env) as process:
        wait_until(lambda: rule.hits, process=process)
        workers = descendants(process.pid)
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        gate.set()
        result = process.wait(60)
        assert (result.reason, "frozen" in result.stderr) == ("store_stalled", True), result
        wait_until(lambda: all(map(is_gone, workers)), what="the workers to end")
    assert printed(prefetch(uri))
    assert share(uri) == 1


@needs_root
@pytest.mark.parametrize(("options", "reason"), [("size=6m", "volume_full"), ("ro", "volume_unwritable")])
def test_a_full_or_read_only_volume_fails_it_but_no_fetch(
    options, reason, uri, relay, arguments, cache, dest
):
    cache.mkdir()
    script = f'mount -t tmpfs -o {options} none {cache}; "$@" || echo "prefetch $?"; '
    script += f"dd if=/dev/zero of={cache}/other || true; $1 fetch {uri} {dest} --node-cache {cache}"
    result = with_mounts(script, *arguments(uri), env=relay.env)
    assert (result.code, result.reason, result.stdout.splitlines()[0]) == (0, reason, "prefetch 6"), result
    assert on_disk(dest) == staged_form(MODEL)


@needs_root
@pytest.mark.slow
def test_a_cache_that_is_mounted_read_only_serves_an_outage(uri, relay, prefetch, cache, dest):
    (line,) = printed(prefetch(uri))
    assert copy_files(cache)
    relay.down()
    flags = "--node-cache", cache, "--expect-revision", line["revision"]
    result = with_mounts(
        f'mount --bind -o ro {cache} {cache}; "$@"', "fetch", uri, dest, *flags, env=relay.env
    )
    assert (result.code, on_disk(dest)) == (0, staged_form(MODEL)), result
