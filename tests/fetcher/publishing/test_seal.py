"""`seal`: digests for a model where it lies."""

import boto3.s3.transfer
import pytest

from testbed import faults
from testbed.checkpoints import read_files
from testbed.process import MODELSTAGE, modelstage, run
from tests.fetcher.confinement import as_user, needs_root
from tests.fetcher.publishing.models import (
    DOCUMENTS,
    FIRST,
    LARGE,
    LIST,
    UNNEEDED,
    assert_published,
    digest_for,
    flipped,
    is_write,
    large_model,
    printed_digest,
    small_model,
    written,
)
from tests.support.accounts import create_user, read_only_policy

slow = pytest.mark.slow


def reads_far_into(path):
    return lambda request: faults.reads(path)(request) and bool(request.range) and request.range[0] > 0


def test_a_bucket_gets_the_digest_that_a_push_gives_and_nothing_else(store, bucket, relay):
    uri = bucket.upload(large_model() | DOCUMENTS | UNNEEDED)
    result = modelstage("seal", uri, env=relay.env | {"MODELSTAGE_EXPECT_REVISION": "0" * 8})
    digest = digest_for(large_model())
    assert result.stdout == f"{digest}\nmodelstage serve {uri} --expect-digest {digest}\n", result
    assert_published(bucket, large_model(), DOCUMENTS | UNNEEDED)
    assert sum(map(reads_far_into(LARGE), relay.requests)) == 2
    relay.requests.clear()
    assert printed_digest(modelstage("seal", uri, env=relay.env)) == digest
    assert not any(map(is_write, relay.requests))


def test_with_replace_the_list_is_replaced_and_the_log_says_what_changed(folder):
    files = small_model()
    source = folder(files)
    before = printed_digest(modelstage("seal", source))
    files |= {FIRST: flipped(files[FIRST]), "chat_template.jinja": b"{{ messages }}"}
    del files["LICENSE"]
    changed = folder(files | {LIST: read_files(source)[LIST]})
    result = modelstage("seal", changed, "--replace")
    assert printed_digest(result) == digest_for(files)
    assert read_files(changed).keys() == {LIST, *files}
    assert digest_for(files) in (changed / LIST).read_text()
    [event] = result.named("digest_list_replaced")
    assert [event[name] for name in ("earlier_digest", "changed", "added", "removed")] == [
        before,
        [FIRST],
        ["chat_template.jinja"],
        ["LICENSE"],
    ]


@slow
def test_a_list_that_cannot_be_read_is_overwritten_only_with_replace(folder):
    source = folder(small_model() | {LIST: b'{"format": 2}'})
    assert modelstage("seal", source).reason == "digest_list_invalid"
    assert (source / LIST).read_bytes() == b'{"format": 2}'
    assert printed_digest(modelstage("seal", source, "--replace")) == digest_for(small_model())


@slow
@pytest.mark.parametrize("parts", ["one", "many"])
def test_bytes_that_fail_the_stores_crc_are_read_again_and_never_sealed(parts, minio, bucket, relay, folder):
    uri = bucket.upload(large_model())
    how = boto3.s3.transfer.TransferConfig(multipart_threshold=2**30 if parts == "one" else 2**23)
    path, crc = str(folder(large_model()) / LARGE), {"ChecksumAlgorithm": "CRC32"}
    minio.client.upload_file(path, bucket.name, f"model/{LARGE}", ExtraArgs=crc, Config=how)

    relay.inject(faults.response_body(flipped), when=reads_far_into(LARGE))
    [failure] = modelstage("seal", uri, env=relay.env).named("failed")
    assert (failure["reason"], failure["uri"]) == ("content_mismatch", f"{uri}/{LARGE}")
    assert bucket.keys(f"model/{LIST}") == []

    relay.heal()
    relay.inject(faults.response_body(flipped), when=reads_far_into(LARGE), times=1)
    result = modelstage("seal", uri, env=relay.env)
    assert (printed_digest(result), len(result.named("reading_again"))) == (digest_for(large_model()), 1)


@slow
def test_the_header_that_is_hashed_is_the_one_that_was_planned(bucket, relay):
    uri = bucket.upload(small_model())
    rename = faults.response_body(lambda body: body.replace(b'"pt"', b'"tf"'))
    relay.inject(rename, when=faults.reads(FIRST), times=1)
    [failure] = modelstage("seal", uri, env=relay.env).named("failed")
    assert (failure["reason"], failure["path"], failure["byte_range"][:2]) == (
        "content_mismatch",
        FIRST,
        "0-",
    )


@slow
def test_a_folder_that_changes_meanwhile_is_not_sealed(bucket, relay):
    uri = bucket.upload(large_model())
    relay.inject(faults.call(lambda: bucket.put("model/added.py", b"")), when=reads_far_into(LARGE), times=1)
    assert modelstage("seal", uri, env=relay.env).reason == "source_changed"
    assert bucket.keys(f"model/{LIST}") == []


@slow
@needs_root
def test_a_folder_that_cannot_be_written_is_named(folder):
    source = folder(small_model())
    result = run([*as_user(1234, 1234), MODELSTAGE, "seal", source])
    assert (result.code, result.reason) == (6, "volume_unwritable"), result
    assert f"{source}/{LIST}" in result.named("failed")[0]["message"]


@slow
def test_a_role_that_cannot_write_is_told_before_the_weights_are_read(minio, bucket, relay):
    uri, policy = bucket.upload(large_model()), read_only_policy(bucket, "model")
    result = modelstage("seal", uri, env=relay.env | create_user(minio, policy).env)
    assert (result.code, result.reason) == (3, "access_denied")
    assert not any(map(reads_far_into(LARGE), relay.requests))

    policy["Statement"][0]["Action"].append("s3:PutObject")
    assert modelstage("seal", uri, env=relay.env | create_user(minio, policy).env).code == 0
    assert written(relay) == [LIST]
