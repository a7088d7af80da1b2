"""What `push` copies, what it prints, and what it refuses before it writes."""

import json
import os
import shlex

import pytest

from modelstage.publishing.reader import Buffers
from modelstage.system.sizes import GIB, MIB
from testbed import faults
from testbed.checkpoints import INDEX, shard, small_files, write_hub_cache
from testbed.process import modelstage
from tests.fetcher.confinement import CHART_MEMORY, with_memory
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
    is_part,
    large_model,
    printed_digest,
    small_model,
    written,
)
from tests.support.accounts import create_user, read_only_policy


def test_a_folder_is_published_once_with_only_what_serving_needs(store, bucket, relay, push, dest):
    files = large_model() | {"2_Dense/model.safetensors": shard(["weight"]), "a b+é%20.txt": b"text"}
    servers_variables = {"MODELSTAGE_EXPECT_DIGEST": "old", "MODELSTAGE_SIGNED_BY": "/missing.pem"}
    result = push(files | DOCUMENTS | UNNEEDED, env=servers_variables)
    digest = digest_for(files)
    assert result.stdout == f"{digest}\nmodelstage serve {bucket.uri('model')} --expect-digest {digest}\n", (
        result
    )
    assert_published(bucket, files, DOCUMENTS)
    assert written(relay)[-2:] == [LIST, "config.json"]
    parts = list(filter(is_part, relay.requests))
    assert [part.headers["X-Amz-Content-SHA256"] for part in parts] == ["UNSIGNED-PAYLOAD"] * 3
    assert not any("Expect" in request.headers for request in relay.requests)
    assert {"Content-MD5" in part.headers for part in parts} == {store.name != "minio"}

    assert printed_digest(push(files | DOCUMENTS)) == digest
    assert written(relay) == []
    if store.name == "minio":  # It kept a CRC of the whole object, so nothing large is read back.
        assert not any(map(faults.reads(LARGE), relay.requests))
    assert modelstage("fetch", bucket.uri("model"), dest, "--expect-digest", digest, env=store.env).code == 0


@pytest.mark.slow
def test_the_printed_command_is_quoted_and_repeats_the_flags_that_it_needs(bucket, folder, dest):
    uri, store = bucket.uri("it's $(a) model"), bucket.store
    source = folder(small_model() | UNNEEDED)
    flags = ["--endpoint-url", store.endpoint, "--include", "*.png"]
    unused = ["--exclude", "empty.txt", "--max-staged-size", "1"]
    result = modelstage("push", source, f"{uri}//", *flags, *unused, env=store.credentials.env)
    digest, command = printed_digest(result), shlex.split(result.stdout.splitlines()[1])
    assert command == ["modelstage", "serve", uri, "--expect-digest", digest, *flags]
    assert modelstage("fetch", uri, dest, *command[3:], env=store.credentials.env).code == 0
    assert ((dest / "logo.png").exists(), (dest / "empty.txt").exists()) == (True, False)


@pytest.mark.slow
def test_a_hub_cache_and_another_bucket_give_the_same_digest(bucket, push, tmp_path):
    files = large_model()
    assert printed_digest(push(write_hub_cache(files, tmp_path / "cache"))) == digest_for(files)
    other = bucket.store.bucket()
    result = modelstage("push", bucket.uri("model"), other.uri("model"), env=bucket.store.env)
    assert printed_digest(result) == digest_for(files)
    assert_published(other, files)


@pytest.mark.slow
def test_an_adapter_is_whole_before_its_config_appears(bucket, relay, push):
    result = push(ADAPTER)
    assert result.stdout.splitlines()[1].startswith("modelstage check "), result
    assert written(relay) == ["adapter_model.safetensors", LIST, "adapter_config.json"]
    assert_published(bucket, ADAPTER)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tokenizer.json": b"{"}, "json_invalid"),
        pytest.param({FIRST: small_model()[FIRST][:-1]}, "shard_corrupt", marks=pytest.mark.slow),
        pytest.param({LIST: b"{}"}, "digest_list_invalid", marks=pytest.mark.slow),
    ],
)
def test_a_broken_model_is_refused_before_anything_is_written(change, reason, relay, push):
    result = push(small_model() | change)
    assert (result.code, result.reason, written(relay)) == (4, reason, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["{source}", "{source}-copy"], (2, "bad_setting")),
        (["{source}", "hf://org/name"], (2, "bad_setting")),
        (["org/name", "{bucket}"], (2, "bad_source")),
        (["{source}/nothing", "{bucket}"], (4, "model_not_found")),
        (["{source}", "{bucket}-missing/model"], (3, "bucket_not_found")),
        (["{source}", "{bucket}", "--expect-digest", "sha256:0"], (2, "bad_setting")),
    ],
)
def test_wrong_arguments_are_named(arguments, expected, bucket, folder):
    names = {"source": folder(small_model()), "bucket": bucket.uri()}
    result = modelstage("push", *(text.format(**names) for text in arguments), env=bucket.store.env)
    assert (result.code, result.reason, bucket.keys()) == (*expected, [])


def test_damage_to_a_sealed_source_is_not_published(bucket, push, folder):
    source = folder(large_model())
    assert modelstage("seal", source).code == 0
    (source / LARGE).write_bytes(flipped(large_model()[LARGE], 10 * MIB))
    [failure] = push(source).named("failed")
    first, last = map(int, failure["byte_range"].split("-"))
    assert (failure["reason"], failure["path"], last - first + 1) == ("content_mismatch", LARGE, 9 * MIB)
    assert first <= 10 * MIB <= last
    assert not in_bucket(bucket).keys() & {LARGE, LIST, "config.json"}


@pytest.mark.slow
@pytest.mark.parametrize("change", ["added", "removed", "resized"])
def test_a_source_whose_list_is_stale_is_refused(change, relay, push, folder):
    source = folder(small_model())
    assert modelstage("seal", source).code == 0
    path = source / ("chat_template.jinja" if change == "added" else "LICENSE")
    path.unlink() if change == "removed" else path.write_text("Other text")
    result = push(source)
    assert (result.code, result.reason, written(relay)) == (4, "digest_list_stale", [])
    assert push(source, "--exclude", path.name).code == 0


@pytest.mark.slow
def test_a_file_that_changes_during_the_push_is_not_published(bucket, relay, push, folder):
    source = folder(small_model())
    change = faults.call(lambda: (source / INDEX).write_bytes(small_model()[INDEX].replace(b" ", b"\t")))
    relay.inject(change, when=lambda request: request.method == "PUT", times=1)
    result = push(source)
    assert (result.code, result.reason) == (4, "source_changed")
    assert not in_bucket(bucket).keys() & {INDEX, "config.json"}


def test_the_least_policy_is_that_of_a_reader_and_put_object(minio, bucket, push):
    policy = read_only_policy(bucket, "model")
    refused = push(small_model(), env=create_user(minio, policy).env)
    assert (refused.code, refused.reason) == (3, "access_denied")
    assert "s3:PutObject" in refused.named("failed")[0]["message"]

    policy["Statement"][0]["Action"].append("s3:PutObject")
    writer = create_user(minio, policy).env
    first = push(large_model(), env=writer)
    assert {event["level"] for event in first.events} == {"info"}, first
    bucket.delete("model/config.json")
    assert push(large_model(), env=writer).code == 0
    assert_published(bucket, large_model())


@pytest.mark.slow
def test_a_file_larger_than_the_memory_is_published(bucket, folder):
    size = GIB
    header = json.dumps({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    source = folder(small_files() | {"model.safetensors": len(header).to_bytes(8, "little") + header})
    os.truncate(source / "model.safetensors", 8 + len(header) + size)
    # The limit also counts the threads' stacks, which take next to no memory.
    result = with_memory(CHART_MEMORY + 256 * MIB, "push", source, bucket.uri("model"), env=bucket.store.env)
    bucket.clear()
    assert result.code == 0, result


@pytest.mark.parametrize("size", [0, 5 * GIB, 160_000 * MIB, 160_000 * MIB + 1, 700 * GIB, 2400 * GIB])
def test_any_object_fits_in_the_parts_of_one_upload_and_in_the_same_memory(size):
    buffers = Buffers(size)
    assert 1 <= buffers.parts_in(size) <= 10_000
    assert 5 * MIB <= buffers.part_size <= buffers.count * buffers.part_size <= 256 * MIB
