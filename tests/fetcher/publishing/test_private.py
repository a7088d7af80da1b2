"""What `push` keeps out of the bucket, and that what it does publish still loads."""

import json

import pytest

from modelstage import stage
from testbed.checkpoints import read_files, write_files, write_hub_cache
from testbed.evidence import sealed
from testbed.process import modelstage
from testbed.signatures import key_pair, reference_verify
from tests.fetcher.publishing.models import (
    FIRST,
    LIST,
    assert_published,
    digest_for,
    in_bucket,
    printed_digest,
    small_model,
    written,
)

slow = pytest.mark.slow
TOKEN = b"hf_" + b"aB" * 17
ENV = {".env": b"HF_TOKEN=" + TOKEN}
NAMES = [".netrc", "sub/.env.local", "prod.env", "credentials", "Secrets.yaml", "token", "client.p12"]


def test_private_files_are_left_out_and_the_rest_loads_with_its_signature(
    bucket, push, folder, tmp_path, dest, setenv
):
    key, public = key_pair(tmp_path)
    code = f'START = "-----BEGIN PRIVATE KEY-----"\nCOMMIT = "{"a" * 40}"\nTOKEN = "hf_{"x" * 34}"\n'.encode()
    files = small_model() | {"tokens.txt": b"a b", "key.pub": public.read_bytes(), "keys.py": code}
    private = ENV | dict.fromkeys(NAMES, b"hunter2") | {".signing": key.read_bytes()}
    result = push(files | private, "--sign-key", key)
    assert_published(bucket, files)
    assert result.named("files_left_out")[0]["paths"] == sorted(private)
    setenv(bucket.store.env)
    stage(bucket.uri("model"), dest, signed_by=public, expect_digest=printed_digest(result))
    reference_verify(folder(in_bucket(bucket)), public)


def test_include_overrules_only_where_it_names_the_file(bucket, push, tmp_path):
    named = ENV | {"test.pem": key_pair(tmp_path)[0].read_bytes(), ".extra/notes.txt": b"notes"}
    others = {".netrc": b"x", ".extra/.env.local": b"x", ".aws/config": b"x", "credentials.json": b"{}"}
    flags = [f"--include={each}" for each in ("*", "*.json", ".env", "test.pem", ".extra")]
    assert push(small_model() | named | others, *flags).code == 0
    assert_published(bucket, small_model() | named)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(str.encode, id="a key"),
        pytest.param(lambda pem: pem.replace("\n", "\r\n").encode("utf-16"), id="PowerShell", marks=slow),
        pytest.param(lambda pem: json.dumps({"private_key": pem}).encode(), id="in JSON", marks=slow),
        pytest.param(
            lambda pem: pem.replace("PRIVATE KEY", "PGP PRIVATE KEY BLOCK").encode(), id="PGP", marks=slow
        ),
        pytest.param(lambda _: b"hub_token: " + TOKEN, id="a Hub token"),
        pytest.param(lambda _: b"export AWS_SECRET_ACCESS_KEY=" + b"aB3/" * 10, id="AWS", marks=slow),
    ],
)
def test_a_secret_in_a_file_of_any_name_is_refused(saved, relay, push, tmp_path):
    files = small_model() | {"train.yaml": saved(key_pair(tmp_path)[0].read_text())}
    [failure] = push(files, "--include", "*").named("failed")
    assert (failure["reason"], failure["path"], written(relay)) == ("bad_source", "train.yaml", [])


@pytest.mark.parametrize(
    ("link", "target", "path"),
    [
        ("notes.txt", "notes.txt", "notes.txt"),
        ("more", ".", "more/notes.txt"),
        pytest.param("README.md", "notes.txt", "README.md", marks=slow),
    ],
)
def test_a_link_out_of_the_folder_is_refused_unless_included(
    link, target, path, bucket, relay, push, tmp_path
):
    source = write_files(small_model(), tmp_path / "model")
    outside = write_files({"notes.txt": b"private"}, tmp_path / "model-private/blobs")
    (source / link).symlink_to(outside / target)
    [failure] = push(source).named("failed")
    assert (failure["reason"], failure["path"], written(relay)) == ("bad_source", path, [])
    assert push(source, "--include", link).code == 0
    assert in_bucket(bucket)[path] == b"private"


def test_links_of_the_kubelet_and_to_a_hub_caches_blobs_are_followed(bucket, push, tmp_path):
    files = small_model()
    source = write_files({f"..2027_01_01/{path}": data for path, data in files.items()}, tmp_path / "volume")
    (source / "..data").symlink_to("..2027_01_01")
    snapshot = write_hub_cache(files, tmp_path / "cache/models--a--b") / "snapshots/0a1b2c"
    shared = write_files({"ab" * 32: files[FIRST]}, tmp_path / "cache/blobs/ab") / ("ab" * 32)
    (blob := (snapshot / FIRST).resolve()).unlink()
    blob.symlink_to(shared)
    for path in files:
        (source / path).symlink_to(snapshot / path if path in (FIRST, "LICENSE") else f"..data/{path}")
    (tmp_path / "current").symlink_to(source)
    assert push(tmp_path / "current").code == 0
    assert_published(bucket, files)


def test_a_sealed_folder_keeps_its_digest_and_is_pushed_only_on_the_users_word(
    bucket, relay, push, folder, tmp_path, dest, setenv
):
    key, public = key_pair(tmp_path)
    source, digest = folder(small_model() | ENV), digest_for(small_model() | ENV)
    assert printed_digest(modelstage("seal", source, "--sign-key", key)) == digest
    stage(source, tmp_path / "local", signed_by=public, expect_digest=digest)
    [failure] = push(source).named("failed")
    assert (failure["reason"], failure["path"], written(relay)) == ("bad_source", ".env", [])
    assert printed_digest(push(source, "--include", ".env")) == digest
    setenv(bucket.store.env)
    stage(bucket.uri("model"), dest, signed_by=public, expect_digest=digest)


@slow
def test_a_private_file_that_came_after_the_seal_does_not_outdate_it(bucket, push, folder, tmp_path):
    published = sealed(small_model(), key_pair(tmp_path)[0])
    assert push(published | ENV).code == 0
    assert in_bucket(bucket) == published


def test_a_push_that_an_earlier_release_made_is_repeated_with_the_same_digest(bucket, relay, push, folder):
    source = folder(small_model() | ENV)
    (source / "notes.txt").symlink_to(folder({"notes.txt": b"notes"}) / "notes.txt")
    bucket.upload(published := sealed(read_files(source)))
    assert printed_digest(push(source)) == json.loads(published[LIST])["digest"]
    assert written(relay) == []
