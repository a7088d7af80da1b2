"""A push beside what is already in its folder, or is being put there."""

import threading

import pytest

from testbed import faults
from testbed.checkpoints import checkpoint
from testbed.process import modelstage, start_modelstage
from tests.fetcher.publishing.models import (
    ADAPTER,
    DOCUMENTS,
    FIRST,
    LARGE,
    LIST,
    UNNEEDED,
    assert_published,
    digest_for,
    flipped,
    in_bucket,
    is_completion,
    is_write,
    large_model,
    printed_digest,
    small_model,
    unfinished_uploads,
    written,
)

slow = pytest.mark.slow
ALL_BUT_THE_LICENCE = {path: data for path, data in small_model().items() if path != "LICENSE"}


@pytest.mark.parametrize(
    "there",
    [
        pytest.param({FIRST: flipped(small_model()[FIRST])}, id="half of another model"),
        pytest.param(small_model(seed=1), id="another model", marks=slow),
        pytest.param(checkpoint(shards=3), id="other names", marks=slow),
        pytest.param({"LICENSE": b"MIT"}, id="another size", marks=slow),
        pytest.param({"chat_template.jinja": b"{{ x }}"}, id="a file that would be staged", marks=slow),
        pytest.param({"v1/config.json": b"{}"}, id="a folder of models", marks=slow),
        pytest.param({"pytorch_model.bin": b"pickle"}, id="a pickled model", marks=slow),
        pytest.param({"llama.gguf": b"GGUF"}, id="a model in GGUF", marks=slow),
        pytest.param({LIST: b"{}"}, id="another list", marks=slow),
        pytest.param({"model.sig": b"{}"}, id="another signature", marks=slow),
        pytest.param(ALL_BUT_THE_LICENCE, id="a whole model with a file less", marks=slow),
    ],
)
def test_a_folder_with_something_else_is_refused_before_anything_is_written(there, bucket, relay, push):
    bucket.upload(there)
    result = push(small_model())
    assert (result.code, result.reason) == (2, "destination_conflict"), result
    assert not any(map(is_write, relay.requests))


@slow
def test_one_bit_of_a_large_object_tells_two_pushed_models_apart(store, bucket, relay, push):
    assert push(large_model()).code == 0
    for path in (LIST, "config.json"):
        bucket.delete(f"model/{path}")
    [failure] = push(large_model() | {LARGE: flipped(large_model()[LARGE])}).named("failed")
    assert (failure["reason"], failure["path"], written(relay)) == ("destination_conflict", LARGE, [])


@slow
def test_what_another_tool_has_uploaded_is_kept_if_it_is_the_same(store, bucket, relay, push, folder):
    files = large_model()
    there = {"config.json": files["config.json"], LARGE: folder(files) / LARGE}
    bucket.upload(there | UNNEEDED | {"sub/": b""})
    bucket.upload(small_model(seed=1), "model-v2")
    on_the_way = relay.inject(
        faults.response_body(flipped), when=lambda r: faults.reads(LARGE)(r) and r.range[0] > 0, times=1
    )
    assert printed_digest(push(files | DOCUMENTS)) == digest_for(files)
    assert on_the_way.hits == 1
    assert set(written(relay)) == {LIST, *files, *DOCUMENTS} - there.keys()
    assert written(relay)[-2:] == [LIST, FIRST]  # The config was there, so only a shard kept readers away.


@slow
@pytest.mark.parametrize("path", [FIRST, LARGE])
def test_an_object_that_appears_meanwhile_is_never_replaced(path, store, bucket, relay, push):
    theirs = flipped(large_model()[path])
    relay.inject(
        faults.call(lambda: bucket.put(f"model/{path}", theirs)),
        when=lambda request: path in request.path and (path == FIRST or is_completion(request)),
        times=1,
    )
    result = push(large_model())
    found = in_bucket(bucket)
    assert (result.reason, found[path] == theirs, "config.json" in found) == (
        "destination_conflict",
        True,
        False,
    )


@slow
def test_a_foreign_file_that_appears_meanwhile_keeps_the_model_unfinished(bucket, relay, push):
    relay.inject(faults.call(lambda: bucket.put("model/modeling.py", b"pass")), when=is_write, times=1)
    assert push(small_model()).reason == "destination_conflict"
    assert not in_bucket(bucket).keys() & {LIST, "config.json"}


@slow
def test_two_pushes_of_one_model_at_once_both_succeed(store, bucket, relay, folder):
    both_have_listed = threading.Barrier(2, timeout=30)
    relay.inject(faults.call(both_have_listed.wait), when=is_write, times=2)
    command = ["push", folder(large_model()), bucket.uri("model")]
    with start_modelstage(*command, env=relay.env) as one, start_modelstage(*command, env=relay.env) as other:
        assert printed_digest(one.wait()) == printed_digest(other.wait())
    assert_published(bucket, large_model())
    assert unfinished_uploads(bucket) == []


def test_a_folder_inside_a_published_model_is_refused(bucket, relay, push, folder):
    assert push(small_model()).code == 0
    before = in_bucket(bucket)
    result = modelstage("push", folder(ADAPTER), bucket.uri("model/adapters/sql"), env=relay.env)
    assert (result.reason, in_bucket(bucket)) == ("destination_conflict", before)
    assert bucket.uri(f"model/{LIST}") in result.named("failed")[0]["message"]


@slow
def test_a_role_need_not_list_the_folders_above(bucket, relay, push):
    above = relay.inject(
        faults.error(403, "AccessDenied"), when=lambda r: faults.is_listing(r) and not r.query.get("prefix")
    )
    assert (push(small_model()).code, above.hits > 0) == (0, True)
