"""Which checksum a store is found to have."""

import base64
import hashlib

import pytest

from testbed import faults
from tests.fetcher.stores.opened import failure, use

DIGEST = hashlib.sha256(b"content").digest()
TEXT = base64.b64encode(DIGEST).decode()


@pytest.fixture
def files():
    return {"a": b"content"}


@pytest.fixture
def with_sha256(minio, uri, bucket):
    bucket.store.client.put_object(Bucket=bucket.name, Key="model/a", Body=b"content", ChecksumSHA256=TEXT)


async def check_of(store, objects):
    return (await store.checksum(objects["a"])).crc


@pytest.mark.parametrize("fault", [None, faults.answer(403), faults.answer(429), faults.reset()])
def test_a_whole_sha256_is_found_even_where_every_head_fails(minio, with_sha256, uri, relay, fault):
    if fault:
        relay.inject(fault, when=lambda request: request.method == "HEAD")
    check = use(uri, check_of)
    assert (check.algorithm, check.value, check.size) == ("sha256", DIGEST, 7)


@pytest.mark.parametrize(
    "headers", [{"x-amz-checksum-sha256": f"{TEXT}-1"}, {"x-amz-checksum-type": "COMPOSITE"}]
)
def test_a_sha256_of_parts_is_not_taken_for_the_objects(minio, with_sha256, uri, relay, headers):
    relay.inject(faults.response_headers(headers))
    assert use(uri, check_of) is None


def test_a_store_that_is_too_busy_to_give_a_checksum_is_not_taken_to_have_none(uri, relay):
    relay.inject(faults.error(503, "SlowDown"), when=lambda request: "x-amz-checksum-mode" in request.headers)
    assert failure(uri, check_of, timeout=1).reason.slug == "store_unavailable"
