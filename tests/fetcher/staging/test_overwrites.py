"""Without a digest list, the shards' ages show that one model is being uploaded over another."""

import hashlib
import os
import re
import time
from datetime import UTC, datetime, timedelta

import pytest

from modelstage import ModelstageError, stage
from modelstage.model.paths import DIGEST_LIST
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, shard_names, write_files
from testbed.evidence import sealed
from testbed.process import modelstage
from tests.fetcher.outcomes import logged

OLD, NEW = checkpoint(), checkpoint(seed=1)
FIRST, SECOND, THIRD = SHARDS = shard_names(OLD)
HOUR, DAY, MONTH = 3600, 86400, 30 * 86400


def aged(folder, files, ages):
    """A month old, but for `ages`."""
    write_files(files, folder)
    for path in files:
        os.utime(folder / path, (time.time() - ages.get(path, MONTH),) * 2)
    return folder


@pytest.fixture
def mix(tmp_path):
    return aged(tmp_path / "mix", OLD | {FIRST: NEW[FIRST]}, {FIRST: 20})


@pytest.mark.parametrize(
    "ages",
    [(20, MONTH, MONTH), (MONTH, 20, 300), (20, 2 * HOUR, 2 * HOUR + 60), (20, MONTH // 2, MONTH)],
    ids=["one new", "one old", "on the same day", "mended before"],
)
def test_a_mix_is_waited_for_and_then_refused_by_name(tmp_path, dest, ages):
    source = aged(tmp_path / "source", OLD, dict(zip(SHARDS, ages, strict=True)))
    began = time.monotonic()
    with pytest.raises(ModelstageError, match=r"^upload_unfinished") as caught:
        stage(source, dest, timeout=1)
    assert time.monotonic() - began >= 1
    assert all(path in caught.value.problem for path in SHARDS)


def test_the_pin_that_the_refusal_gives_settles_it(mix, dest):
    with pytest.raises(ModelstageError) as caught:
        stage(mix, dest, timeout=1)
    pin = re.search(r"--expect-revision (\w+)", caught.value.remedy)[1]
    assert stage(mix, dest, expect_revision=pin).revision.startswith(pin)


def test_an_overwrite_that_ends_in_time_gives_the_new_model(uri, bucket, relay, dest, tmp_path):
    bucket.put(f"model/{FIRST}", NEW[FIRST])
    now = datetime.now(UTC)
    objects = "".join(
        f"<Contents><Key>model/{path}</Key><Size>{len(data)}</Size>"
        f"<ETag>{hashlib.md5(data).hexdigest()}</ETag>"
        f"<LastModified>{(now - timedelta(days=30 * (path != FIRST))).isoformat()}</LastModified></Contents>"
        for path, data in (OLD | {FIRST: NEW[FIRST]}).items()
    )
    half_way = faults.answer(200, f"<ListBucketResult>{objects}</ListBucketResult>".encode())
    relay.inject(half_way, when=lambda request: "prefix" in request.query, times=1)
    relay.inject(
        faults.call(lambda: bucket.upload(NEW)), when=lambda request: "prefix" in request.query, times=1
    )
    revision = stage(uri, dest, timeout=60).revision
    assert revision == stage(bucket.upload(NEW, "whole"), tmp_path / "whole").revision


@pytest.mark.parametrize(
    ("files", "ages"),
    [
        (OLD, {FIRST: 50 * 60, SECOND: 49 * 60, THIRD: 20}),
        (OLD, {FIRST: 2 * DAY, SECOND: DAY, THIRD: 20}),
        (OLD | {"README.md": b"x"}, dict.fromkeys(["config.json", "README.md", INDEX], 20)),
        (sealed(OLD), {FIRST: 20}),
    ],
    ids=["a pause", "a slow upload", "edited small files", "a digest list"],
)
def test_what_is_no_overwrite_is_staged_at_once(tmp_path, dest, caplog, files, ages):
    stage(aged(tmp_path / "source", files, ages), dest, timeout=1)
    assert not logged(caplog, "model_warning")


def test_a_hub_cache_may_share_old_shards_with_a_new_revision(tmp_path, dest):
    assert stage(aged(tmp_path / "snapshots" / ("a" * 40), OLD, {FIRST: 20}), dest, timeout=1).main_shards


def test_a_shard_that_was_replaced_long_ago_is_only_named(tmp_path, dest, caplog):
    stage(aged(tmp_path / "source", OLD, {SECOND: DAY}), dest, timeout=1)
    assert logged(caplog, "model_warning")[0]["message"].startswith(f"{SECOND} changed 696 hours after")


def test_a_single_file_that_was_saved_over_an_indexed_model_is_not_taken_for_a_leftover(tmp_path, dest):
    files = OLD | checkpoint(shards=1, tensors_per_shard=12, index=False)
    source = aged(tmp_path / "source", files, {"model.safetensors": DAY})
    with pytest.raises(ModelstageError, match=r"^model_ambiguous.*two saves"):
        stage(source, dest)
    assert stage(source, dest, exclude=["model-*", INDEX]).main_shards == ["model.safetensors"]
    assert stage(aged(source, files, {"model.safetensors": 2 * MONTH}), dest).main_shards == SHARDS


def test_seal_does_not_vouch_for_a_mix(mix):
    result = modelstage("seal", mix, "--timeout", 1, env={})
    assert (result.code, result.reason) == (4, "upload_unfinished"), result
    assert not (mix / DIGEST_LIST).exists()


def test_nor_for_one_that_was_abandoned_long_ago_unless_it_is_told_to(tmp_path):
    folder = aged(tmp_path / "model", OLD, {FIRST: 24 * 3600})
    assert modelstage("seal", folder, env={}).reason == "upload_unfinished"
    assert not (folder / DIGEST_LIST).exists()
    assert modelstage("seal", folder, "--replace", env={}).code == 0
