"""An upload that runs while the fetcher reads never gives a mix of two revisions."""

import itertools

import pytest

from modelstage import stage
from testbed import faults
from testbed.checkpoints import checkpoint
from tests.fetcher.outcomes import on_disk, staged_form


def test_every_read_is_tied_to_the_listed_object(uri, relay, dest):
    staged = stage(uri, dest)
    sent = {r.path.rpartition("/")[2]: r.headers["If-Match"] for r in filter(faults.reads(), relay.requests)}
    assert sent == {path: f'"{file.etag}"' for path, file in staged.manifest.files.items()}


@pytest.mark.parametrize("if_match", ["honoured", "ignored"])
@pytest.mark.parametrize("moment", ["00002-of", "/config.json"])
def test_a_model_replaced_meanwhile_is_staged_as_the_new_one(
    uri, bucket, relay, dest, tmp_path, moment, if_match
):
    new = checkpoint(seed=1, tensor_bytes=2048) | {"config.json": b'{"revision": 2}'}
    relay.inject(faults.call(lambda: bucket.upload(new)), when=faults.reads(moment), times=1)
    if if_match == "ignored":
        relay.inject(faults.ignore_header(bucket.store, "If-Match"))
    staged = stage(uri, dest)
    assert on_disk(dest) == staged_form(new)
    assert staged.manifest == stage(uri, tmp_path / "afresh").manifest


@pytest.mark.parametrize("change", ["replaced", "added", "deleted"])
def test_a_change_after_an_objects_last_read_is_noticed(uri, files, bucket, relay, dest, tmp_path, change):
    path = "model-00001-of-00003.safetensors"
    changes = {
        "replaced": lambda: bucket.put(f"model/{path}", checkpoint(seed=1)[path]),
        "added": lambda: bucket.put("model/chat_template.jinja", b"{{ messages }}"),
        "deleted": lambda: bucket.delete("model/generation_config.json"),
    }
    before = stage(uri, tmp_path / "before").revision
    relay.inject(faults.call(changes[change]), when=faults.is_listing, skip=1, times=1)
    assert stage(uri, dest).revision == stage(uri, tmp_path / "after").revision != before


def test_a_bucket_that_keeps_changing_is_named(uri, bucket, relay, refused):
    versions = itertools.count()
    upload = faults.call(lambda: bucket.put("model/config.json", b'{"v": %d}' % next(versions)))
    rule = relay.inject(upload, when=faults.reads("/config.json"))
    assert f"{uri}/config.json" in refused("source_changed", uri)
    assert rule.hits == 3


def test_a_listed_object_that_is_not_found_is_not_waited_for(uri, relay, refused):
    rule = relay.inject(faults.error(404, "NoSuchKey"), when=faults.reads("/config.json"))
    assert "404 NoSuchKey" in refused("source_changed", uri)
    assert rule.hits == 3  # Once for each fresh listing.


def test_changes_to_skipped_files_do_not_matter(uri, bucket, relay, dest, tmp_path):
    before = stage(uri, tmp_path / "before").revision
    relay.requests.clear()
    relay.inject(faults.call(lambda: bucket.put("model/README.md", b"new")), when=faults.reads(), times=1)
    assert stage(uri, dest).revision == before
    assert sum(map(faults.reads("/config.json"), relay.requests)) == 1
