"""Input past a limit is refused under the chart's memory limit."""

import pytest

from modelstage.model import limits
from modelstage.system.sizes import MIB
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, shard_name
from tests.fetcher.confinement import CHART_MEMORY, with_memory
from tests.fetcher.model.planning import raw_shard, refusal

SHARD = shard_name(1, 3)


def assert_refused(uri, dest, relay, fact):
    result = with_memory(CHART_MEMORY, "fetch", uri, dest, env=relay.env)
    assert (result.code, result.reason) == (4, "limit_exceeded"), result
    assert fact in result.named("failed")[0]["message"]
    assert not (dest / "modelstage.json").exists()


def test_a_header_past_the_limit_is_refused_unread(uri, bucket, relay, dest):
    length = limits.MAX_HEADER_BYTES + 1
    bucket.put(f"model/{SHARD}", length.to_bytes(8, "little") + bytes(length))
    assert_refused(uri, dest, relay, f"header bytes in {SHARD}")
    assert relay.bytes_sent() < MIB


def test_an_index_past_the_limit_is_refused_unread(uri, bucket, relay, dest):
    bucket.put(f"model/{INDEX}", bytes(limits.MAX_INDEX_BYTES + 1))
    assert_refused(uri, dest, relay, f"bytes in {INDEX}")
    assert relay.bytes_sent() < MIB


def test_headers_that_pass_the_limit_only_together_are_refused(uri, bucket, relay, dest):
    padded = raw_shard(b"{}" + b" " * (limits.MAX_TOTAL_HEADER_BYTES // 3))
    bucket.upload({shard_name(number, 3): padded for number in (1, 2, 3)})
    assert_refused(uri, dest, relay, "header bytes in all shards")


@pytest.mark.parametrize("path", [SHARD, INDEX, "config.json"])
def test_small_json_that_would_fill_the_memory_is_refused_unparsed(uri, bucket, relay, dest, path):
    text = b'{"a":[' + b"{}," * 14_000_000 + b"{}]}"  # Over a gigabyte as Python objects.
    bucket.put(f"model/{path}", raw_shard(text) if path == SHARD else text)
    assert_refused(uri, dest, relay, f"JSON items in {path}")


@pytest.mark.parametrize("path", [SHARD, INDEX, "config.json", "tokenizer.json"])
def test_deeply_nested_json_is_refused(path):
    text = b'{"a":' + b"[" * 200_000 + b"]" * 200_000 + b"}"
    files = checkpoint() | {path: raw_shard(text) if path == SHARD else text}
    assert f"{path} is nested too deeply" in refusal("limit_exceeded", files)


def test_deeply_nested_folders_are_refused(uri, bucket, refused):
    bucket.put("model/" + "a/" * (limits.MAX_DEPTH + 1) + "x", b"x")
    assert "nested folders" in refused("limit_exceeded", uri)


@pytest.mark.slow
def test_a_listing_without_end_is_refused(uri, relay, dest):
    def next_page(exchange):
        page = len(relay.requests)
        keys = "".join(f"<Contents><Key>model/{page}-{n}</Key></Contents>" for n in range(1000))
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page}</NextContinuationToken>"
        faults.answer(200, f"<ListBucketResult>{keys}{more}</ListBucketResult>".encode())(exchange)

    relay.inject(next_page)
    assert_refused(uri, dest, relay, "keys under")
    assert len(relay.requests) == limits.MAX_KEYS // 1000 + 1
