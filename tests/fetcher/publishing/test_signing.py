"""Signatures that `push` and `seal` make, keep or leave alone. The reference tool is the other party."""

import pytest

from testbed.checkpoints import read_files
from testbed.process import modelstage
from testbed.signatures import key_pair, reference_sign, reference_verify
from tests.fetcher.publishing.models import (
    DOCUMENTS,
    LIST,
    SIGNATURE,
    UNNEEDED,
    in_bucket,
    small_model,
    written,
)

slow = pytest.mark.slow


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path)


@pytest.fixture
def fetch_signed(bucket, dest, keys):
    return lambda: modelstage(
        "fetch", bucket.uri("model"), dest, "--signed-by", keys[1], env=bucket.store.env
    )


def test_a_pushed_signature_is_accepted_here_and_by_the_reference_tool(
    bucket, relay, push, folder, keys, fetch_signed
):
    assert push(small_model() | DOCUMENTS | UNNEEDED, "--sign-key", keys[0]).code == 0
    assert written(relay)[-3:] == [LIST, SIGNATURE, "config.json"]
    assert fetch_signed().code == 0
    reference_verify(folder(in_bucket(bucket)), keys[1])
    for path in ("README.md", LIST):
        with pytest.raises(ValueError, match="mismatch"):
            reference_verify(folder(in_bucket(bucket) | {path: b"other"}), keys[1])


def test_a_bad_key_is_refused_before_the_store_is_asked(relay, push, keys):
    result = push(small_model(), "--sign-key", keys[1])
    assert (result.code, result.reason, relay.requests) == (2, "signing_key_invalid", [])


@slow
def test_a_later_push_may_add_a_signature_but_replaces_no_other_keys(
    bucket, relay, push, folder, keys, tmp_path
):
    sign = ["--sign-key", keys[0]]
    for flags, expected in (([], None), (sign, [SIGNATURE]), (sign, []), ([], [])):
        assert push(small_model(), *flags).code == 0
        assert expected in (None, written(relay))
    refused = push(small_model() | DOCUMENTS, "--sign-key", key_pair(tmp_path, "other")[0])
    assert (refused.reason, written(relay)) == ("destination_conflict", [])
    assert push(small_model() | DOCUMENTS, *sign).code == 0
    reference_verify(folder(in_bucket(bucket)), keys[1])


@slow
@pytest.mark.parametrize("by", ["reference", "reference in shards", "seal"])
def test_the_sources_signature_is_kept(by, bucket, push, folder, keys, fetch_signed):
    source = folder(small_model() | DOCUMENTS | UNNEEDED)
    (source / "empty.txt").unlink()  # It has no shards, so that method leaves it unsigned.
    if by == "seal":
        assert modelstage("seal", source, "--sign-key", keys[0]).code == 0
    else:
        reference_sign(source, keys[0], shard_size=1000 if "shards" in by else None)
    assert push(source).code == 0
    assert in_bucket(bucket)[SIGNATURE] == read_files(source)[SIGNATURE]
    assert fetch_signed().code == 0


def test_a_sealed_bucket_verifies_when_downloaded_with_all_that_lies_in_it(bucket, folder, keys):
    uri = bucket.upload(small_model() | DOCUMENTS | UNNEEDED | {"sub/notes.txt": b"", "sub/a.png": b""})
    assert modelstage("seal", uri, "--sign-key", keys[0], env=bucket.store.env).code == 0
    reference_verify(folder(in_bucket(bucket)), keys[1])


@slow
def test_seal_replaces_only_its_own_keys_signature_and_warns_of_one_that_it_outdates(folder, keys, tmp_path):
    source = folder(small_model())
    assert modelstage("seal", source, "--sign-key", keys[0]).code == 0
    signed = read_files(source)
    assert modelstage("seal", source, "--sign-key", keys[0]).code == 0
    assert modelstage("seal", source).named("signature_outdated") == []
    assert read_files(source) == signed

    (source / "LICENSE").write_text("MIT")
    refused = modelstage("seal", source, "--sign-key", key_pair(tmp_path, "other")[0])
    assert (refused.reason, read_files(source)[LIST]) == ("destination_conflict", signed[LIST])
    assert modelstage("seal", source, "--replace").named("signature_outdated")
    assert read_files(source)[SIGNATURE] == signed[SIGNATURE]
    assert modelstage("seal", source, "--sign-key", keys[0], "--replace").code == 0
    reference_verify(source, keys[1])
