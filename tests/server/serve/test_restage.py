"""A server that restarts keeps to its model, and follows it to other objects."""

import asyncio
import shutil

import pytest

from modelstage import StagedModel, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.staging.request import StageRequest, find_staged_model
from modelstage.status.progress import Progress
from modelstage_vllm.engine.prepare import confirm_source
from testbed import faults
from testbed.checkpoints import checkpoint, inside, write_hub_cache
from tests.fetcher.outcomes import assert_streams

MODEL = checkpoint()
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(autouse=True)
def _through_the_relay(relay, setenv):
    setenv(relay.env)


def restart(staged, **keywords):
    options = Options.read(keywords)
    return asyncio.run(confirm_source(prove(staged, Policy.of(options)), options, Progress())).staged


def move_main(bucket, commit):
    bucket.clear()
    return bucket.upload(inside(f"snapshots/{commit}", MODEL) | {"refs/main": commit.encode()})


def test_the_same_weights_in_another_snapshot_are_staged_again(bucket, relay, tmp_path):
    old = stage(move_main(bucket, "aaa"), tmp_path / "dest")
    move_main(bucket, "bbb")
    new = restart(old, expect_revision=old.revision)
    assert (new.revision, new) == (old.revision, StagedModel.open(old.path))
    assert_streams(new, MODEL, relay)


def test_a_cache_in_a_folder_is_followed_too(tmp_path):
    cache = write_hub_cache(MODEL, tmp_path / "cache", "aaa")
    old = stage(cache, tmp_path / "dest")
    shutil.move(cache / "snapshots/aaa", cache / "snapshots/bbb")
    (cache / "refs/main").write_text("bbb")
    assert restart(old).manifest.shards[SHARD].key.endswith(f"/bbb/{SHARD}")


def test_an_old_snapshot_that_is_still_there_will_do_where_nothing_can_be_written(bucket, tmp_path):
    old = stage(move_main(bucket, "aaa"), tmp_path / "dest")
    shutil.rmtree(old.path / ".modelstage")  # Even root cannot write to what is not there.
    bucket.upload(inside("snapshots/bbb", MODEL) | {"refs/main": b"bbb"})
    assert restart(old) == old


def test_another_nodes_directory_is_not_reused_with_the_old_snapshots_keys(bucket, tmp_path):
    old = stage(move_main(bucket, "aaa"), tmp_path / "worker")
    new = stage(move_main(bucket, "bbb"), tmp_path / "driver")
    request = StageRequest.from_manifest(new.manifest, Policy(revision=new.revision), Options())
    assert [find_staged_model(request, each.path) for each in (old, new)] == [None, new]


def test_a_changed_source_is_listed_once_to_find_that_out(bucket, relay, tmp_path):
    old = stage(bucket.upload(MODEL), tmp_path / "dest")
    bucket.upload(checkpoint(seed=1))
    relay.requests.clear()
    with pytest.raises(Exception, match=r"^source_changed"):
        restart(old)
    assert sum(map(faults.is_listing, relay.requests)) == 1


@pytest.mark.parametrize("include", [[], ["*"]], ids=["skipped", "staged, as the first release did"])
def test_a_copy_in_a_sub_folder_is_no_change(bucket, relay, tmp_path, include):
    uri = bucket.upload(MODEL | inside("best", MODEL) | {".tmp/a": b"x"})
    manifest = stage(uri, tmp_path / "dest", include=include).path / "modelstage.json"
    manifest.write_text(manifest.read_text().replace('"*"', ""))
    staged = StagedModel.open(manifest.parent)
    relay.requests.clear()
    assert restart(staged) == staged
    assert {r.headers["Range"] for r in filter(faults.reads(), relay.requests)} == {"bytes=0-0"}
    assert stage(uri, staged.path).manifest.files.keys() == MODEL.keys()
    assert not (staged.path / "best").exists()
