"""From a URI to the model's folder, and through its listing."""

import re

import pytest

from modelstage import ModelstageError, stage
from modelstage.stores.location import Location
from modelstage.stores.sources import parse_source
from testbed import faults
from testbed.checkpoints import checkpoint, small_files, write_files, write_hub_cache
from tests.fetcher.outcomes import on_disk, staged_form
from tests.support.accounts import create_user, read_only_policy

CACHE = "hub/models--org--llama"


@pytest.mark.parametrize(
    "text",
    [
        "s3://models/org/llama",
        "s3://models/org/llama//",
        "s3://models/org/llama/*",
        ' "s3://models/org/llama/"\r\n',
        "\ufeffS3://models/org/llama",
        "s3:/models/org/llama",
        "s3a://models/org/llama",
        "arn:aws:s3:::models/org/llama/",
        "https://models.s3.eu-west-1.amazonaws.com/org/llama/",
        "https://s3.eu-west-1.amazonaws.com/models/org/llama",
        "https://eu-west-1.console.aws.amazon.com/s3/buckets/models?region=eu-west-1&prefix=org%2Fllama/",
    ],
)
def test_a_uri_may_be_pasted_or_typed(text):
    assert parse_source(text) == Location("s3", "models", "org/llama/")


@pytest.mark.parametrize(
    "text",
    [
        *("", "s3://", "org/llama", "gs://b/m", "s3://host:9000/b/m", "s3://$BUCKET/m", "s3://b/\udcff"),
        *("s3://key:hunter2/x@b/m", "https://b.s3.amazonaws.com/m?X-Amz-Signature=hunter2"),
        "s3://b/m?X-Amz-Signature=hunter2",
    ],
    ids=ascii,
)
def test_what_is_no_s3_location_is_refused_without_its_secrets(text):
    with pytest.raises(ModelstageError, match=r"^bad_source") as caught:
        parse_source(text)
    assert "hunter2" not in str(caught.value)


def test_spellings_of_one_folder_give_one_model(store, uri, bucket, files, tmp_path):
    bucket.upload(files, "my org/llama")
    spellings = ["my org/llama", "/my org//llama/", "./my org/llama/.", "my%20org/llama", "my+org/llama"]
    models = [stage(bucket.uri(text), tmp_path / str(n)).manifest for n, text in enumerate(spellings)]
    assert all((model.shards, model.name) == (models[0].shards, "llama") for model in models)


def test_a_model_may_be_at_the_buckets_root(store, bucket, files, setenv, dest):
    setenv(store.env)
    assert stage(bucket.upload(files, ""), dest).manifest.name == bucket.name
    assert on_disk(dest) == staged_form(files)


def test_a_folder_whose_name_begins_alike_is_left_out(store, uri, bucket, files, dest):
    bucket.upload(checkpoint(shards=2, seed=1), "model-v2")
    bucket.put("model.txt", b"x")
    stage(uri, dest)
    assert on_disk(dest) == staged_form(files)


@pytest.mark.parametrize(
    ("typed", "fact"),
    [
        ("org/lama", "There is no model"),
        ("org/Llama", "There is no model"),
        ("org", "There is no model"),
        ("org/llama/config.json", "is a file"),
        ("org/llama/typo", "There is no model"),
    ],
)
def test_a_near_miss_suggests_the_model(store, uri, bucket, files, refused, typed, fact):
    meant = bucket.upload(files, "org/llama")
    message = refused("model_not_found", bucket.uri(typed))
    assert fact in message
    assert re.search(f"Did you mean {meant}[,?]", message)


@pytest.mark.parametrize("above", ["config.json", "model.gguf"])
def test_a_model_a_level_deeper_is_suggested_whatever_lies_above_it(uri, bucket, files, refused, above):
    meant = bucket.upload(files, "run/merged")
    bucket.upload({above: b"{}"}, "run")
    assert meant in refused("model_not_found", bucket.uri("run"))


def test_the_search_for_suggestions_is_bounded_and_survives_a_narrow_policy(
    minio, uri, bucket, relay, setenv, refused
):
    bucket.upload({f"{number}/data.csv": b"x" for number in range(60)}, "lake/a")
    refused("model_not_found", bucket.uri("lake/b"))
    assert len(relay.requests) <= 41
    setenv(create_user(minio, read_only_policy(bucket, "empty")).env)
    assert "Name the folder" in refused("model_not_found", bucket.uri("empty"))


def test_folder_markers_are_skipped_and_empty_files_kept(moto, uri, bucket, files, dest):
    markers = dict.fromkeys(["", "code", "code/", "code_$folder$", "empty/", "other/.keep"], b"")
    bucket.upload(markers | {"sized/": b"x", "__init__.py": b"", "code/__init__.py": b""})
    bucket.put("model", b"")
    stage(uri, dest)
    assert on_disk(dest) == staged_form(files) | {"__init__.py": b"", "code/__init__.py": b""}


def listing(token):
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
    return faults.answer(200, f"<ListBucketResult><KeyCount>0</KeyCount>{more}</ListBucketResult>".encode())


def test_every_page_is_followed_and_skipped_folders_are_not_entered(store, uri, bucket, files, relay, dest):
    files |= {f"sub/{number}.txt": b"x" for number in range(5)}
    bucket.upload(files | {".git/objects/ab": b"x", "checkpoint-1/a": b"x", "sub/onnx/a": b"x"})

    def small_pages(exchange):
        exchange.target = exchange.target.replace("&continuation-token=empty", "") + "&max-keys=2"

    relay.inject(
        listing("empty"), when=lambda r: faults.is_listing(r) and "continuation-token" not in r.query
    )
    relay.inject(faults.rewrite(store, small_pages), when=faults.is_listing)
    stage(uri, dest)

    assert on_disk(dest) == staged_form(files)
    listed = [request.query["prefix"] for request in filter(faults.is_listing, relay.requests)]
    assert set(listed) == {"model/", "model/sub/"}
    assert len(listed) >= 20


@pytest.mark.parametrize(("token", "fact"), [("again", "repeats one page"), ("", "cut short")])
def test_a_listing_that_cannot_be_finished_is_named(uri, relay, refused, token, fact):
    relay.inject(listing(token))
    assert fact in refused("store_refused", uri)
    assert len(relay.requests) <= 2


@pytest.mark.parametrize("ref", [b"bbb", b"bbb\r\n", "bbb".encode("utf-8-sig")])
def test_a_synced_hub_cache_resolves_to_the_snapshot_of_main(uri, bucket, files, relay, dest, ref):
    bucket.upload({"refs/main": ref, "blobs/0123": b"x"}, CACHE)
    bucket.upload(checkpoint(shards=1), f"{CACHE}/snapshots/aaa")
    bucket.upload(files, f"{CACHE}/snapshots/bbb")
    assert stage(bucket.uri(CACHE), dest).manifest.name == "org/llama"
    assert on_disk(dest) == staged_form(files)
    assert not any("blobs" in request.target for request in relay.requests)


def test_a_hub_cache_without_main_needs_a_single_snapshot(uri, bucket, files, refused, tmp_path):
    first = bucket.upload(files, f"{CACHE}/snapshots/aaa")
    assert on_disk(stage(bucket.uri(CACHE), tmp_path / "single").path) == staged_form(files)
    second = bucket.upload(files, f"{CACHE}/snapshots/bbb")
    assert f"{first}/, {second}/" in refused("model_ambiguous", bucket.uri(CACHE))


@pytest.mark.parametrize("litter", ["", ".keep", ".DS_Store", "sub/"])
def test_a_snapshot_that_holds_nothing_does_not_count(moto, uri, bucket, files, dest, litter):
    bucket.upload(files, f"{CACHE}/snapshots/aaa")
    bucket.put(f"{CACHE}/snapshots/bbb/{litter}", b"")
    assert on_disk(stage(bucket.uri(CACHE), dest).path) == staged_form(files)


def test_a_spelling_that_holds_nothing_does_not_count(moto, uri, bucket, files, dest):
    bucket.upload(files, "my llama")
    bucket.put("my%20llama/", b"")
    assert on_disk(stage(bucket.uri("my%20llama"), dest).path) == staged_form(files)


def test_a_tools_folder_is_never_suggested(uri, bucket, files, refused):
    bucket.upload(files, "run/._____temp")
    assert refused("model_not_found", bucket.uri("run")).endswith(f"Did you mean {uri}?")


@pytest.mark.parametrize("name", ["model.tar.gz", "llama.ZIP", "model.tar.zst", "model.tar.gz.part-aa"])
def test_an_archive_is_named_with_what_to_do(uri, bucket, refused, name):
    packed = bucket.upload({name: b"x", "README.md": b"x"}, "out/packed")
    configured = bucket.upload(small_files() | {name: b"x"}, "configured")
    for slug, source in [("model_not_found", packed), ("model_not_found", f"{packed}/{name}")]:
        assert re.search(f"{name}.* Unpack", refused(slug, source))
    assert re.search(f"{name}.* Unpack", refused("shard_missing", configured))


@pytest.mark.parametrize("below", ["", "/snapshots/0a1b2c"])
@pytest.mark.parametrize("left", [None, "config.json.rclonelink"])
def test_a_hub_cache_without_its_links_is_named(uri, bucket, files, refused, tmp_path, below, left):
    cache = write_hub_cache(files, tmp_path / "cache")
    for link in cache.glob("snapshots/*/*"):
        link.unlink()
    write_files({f"snapshots/0a1b2c/{left}": b"../../blobs/0123"} if left else {}, cache)
    for source in (str(cache), bucket.upload(cache, CACHE)):
        assert re.search("without its links.*follows links", refused("model_not_found", source + below))


def test_any_other_folder_is_described_by_what_it_holds(uri, bucket, refused):
    source = bucket.upload({"train.csv": b"x", "logs/a": b"x"}, "lake/a")
    assert "It holds logs/, train.csv." in refused("model_not_found", source)
