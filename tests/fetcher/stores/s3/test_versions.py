"""Gateways whose versions do not add up are worked with or blamed, and a real change is still one."""

import gzip
import itertools
import re

import pytest

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.staging.request import StageRequest
from modelstage.status.progress import Progress
from modelstage.system.tasks import run_blocking
from testbed import faults
from testbed.checkpoints import checkpoint
from tests.fetcher.outcomes import assert_streams, on_disk, staged_form


def is_conditional(request):
    return "If-Match" in request.headers


@pytest.mark.parametrize(
    "refusal",
    [faults.error(412, "PreconditionFailed"), faults.error(501, "NotImplemented")],
    ids=["412", "501"],
)
def test_a_store_that_refuses_every_condition_works_without_them(uri, files, relay, dest, refusal):
    relay.inject(refusal, when=is_conditional)
    staged = stage(uri, dest)
    assert on_disk(dest) == staged_form(files)
    assert [is_conditional(r) for r in filter(faults.reads("/tokenizer.json"), relay.requests)] == [False]
    assert_streams(staged, files, relay)


def test_a_change_is_still_noticed_without_conditions(uri, bucket, relay, dest):
    new = checkpoint(seed=1)
    relay.inject(faults.error(412, "PreconditionFailed"), when=is_conditional)
    relay.inject(faults.call(lambda: bucket.upload(new)), when=faults.reads("00002-of"), times=1)
    stage(uri, dest)
    assert on_disk(dest) == staged_form(new)


def test_a_store_with_neither_conditions_nor_etags_on_reads_is_blamed(uri, relay, refused):
    relay.inject(faults.error(412, "PreconditionFailed"), when=is_conditional)
    relay.inject(faults.response_headers({"ETag": None}))
    assert "gateway" in refused("store_refused", uri)


@pytest.mark.parametrize("if_match", ["honoured", "ignored"])
@pytest.mark.parametrize("step", [0, 1], ids=["fixed", "new each time"])
def test_listed_etags_that_are_not_the_objects_are_blamed_on_the_store(
    uri, bucket, relay, refused, if_match, step
):
    numbers = itertools.count(step=step)
    edit = faults.response_body(lambda body: re.sub(rb"<ETag>[^<]*", b"<ETag>%d" % next(numbers), body))
    relay.inject(edit, when=faults.is_listing)
    if if_match == "ignored":
        relay.inject(faults.ignore_header(bucket.store, "If-Match"))
    message = refused("store_refused", uri)
    assert "gateway" in message
    assert "upload" not in message


def asks_for_one_key(request):
    return faults.is_listing(request) and "max-keys" in request.query


def test_a_busy_listing_does_not_make_a_wrong_etag_an_upload(uri, relay, refused):
    relay.inject(faults.response_headers({"ETag": '"other"'}), when=faults.reads())
    relay.inject(faults.error(503), when=asks_for_one_key)
    assert "upload" not in refused("store_unavailable", uri, timeout=1)


def test_an_empty_page_does_not_make_a_refused_condition_a_deletion(uri, files, relay, dest):
    relay.inject(faults.error(412, "PreconditionFailed"), when=is_conditional)
    page = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    rule = relay.inject(faults.answer(200, page), when=asks_for_one_key)
    stage(uri, dest)
    assert rule.hits
    assert on_disk(dest) == staged_form(files)


@pytest.mark.parametrize("headers", [{}, {"x-goog-stored-content-encoding": "gzip"}])
def test_a_store_that_decompresses_a_file_is_named(uri, bucket, files, relay, refused, headers):
    bucket.put("model/config.json", gzip.compress(files["config.json"]))
    relay.inject(faults.answer(200, files["config.json"], headers), when=faults.reads("/config.json"))
    message = refused("store_refused", uri)
    assert ("Content-Encoding: gzip" if headers else "Content-Encoding") in message


def test_a_role_that_may_not_list_still_tells_a_change_from_a_refused_condition(uri, bucket, relay, dest):
    manifest = stage(uri, dest).manifest
    shard = next(iter(manifest.shards.values())).stored
    relay.inject(faults.error(403, "AccessDenied"), when=faults.is_listing)
    relay.inject(faults.error(412, "PreconditionFailed"), when=is_conditional)

    async def probe():
        request = StageRequest.from_manifest(manifest, Policy(revision=manifest.revision), Options.read({}))
        async with request.open_store(Progress()) as store:
            await store.probe(shard)

    run_blocking(probe())
    bucket.put(shard.key, bytes(shard.size))
    with pytest.raises(ModelstageError, match=r"^source_changed"):
        run_blocking(probe())
