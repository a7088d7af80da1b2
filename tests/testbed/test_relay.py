"""The relay does what the fault tests and the benchmarks take for granted."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import BotoCoreError, ClientError, EndpointConnectionError, SSLError

from testbed import faults
from testbed.link import Link
from testbed.stores import Bucket
from testbed.tls import Authority

KEY = "a b+%/é"
CONTENT = os.urandom(1_000_000)


@pytest.fixture
def read(bucket, relay):
    bucket.put(KEY, CONTENT)
    client = relay.front.client
    return lambda **options: client.get_object(Bucket=bucket.name, Key=KEY, **options)["Body"].read()


def test_signed_requests_pass_and_are_logged(store, bucket, relay, read):
    front = Bucket(relay.front, bucket.name)
    front.put("other", b"x")
    assert front.keys() == [KEY, "other"]
    assert front.store.client.head_object(Bucket=bucket.name, Key=KEY)["ContentLength"] == len(CONTENT)
    assert front.get("other") == b"x"
    assert read(Range="bytes=2-5") == CONTENT[2:6]
    last = relay.requests[-1]
    assert (last.path, last.range, last.status, last.sent) == (f"/{bucket.name}/{KEY}", (2, 5), 206, 4)


def test_an_error_hits_only_the_chosen_requests(relay, read):
    relay.inject(faults.error(503, "SlowDown"), when=faults.reads(KEY), skip=1, times=1)
    read()
    with pytest.raises(ClientError, match="SlowDown"):
        read()
    read()
    assert [request.status for request in relay.requests] == [200, 503, 200]


@pytest.mark.parametrize("fault", [faults.reset(), faults.reset(after=10), faults.cut(after=10)])
def test_a_broken_connection_fails_one_read(relay, read, fault):
    relay.inject(fault, times=1)
    with pytest.raises(BotoCoreError):
        read()
    assert read() == CONTENT


def test_a_stalled_body_ends_when_the_relay_goes_down(relay, read):
    relay.inject(faults.stall(after=10), times=1)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        with pytest.raises(TimeoutError):
            reading.result(0.5)
        relay.down()
        assert isinstance(reading.exception(5), BotoCoreError)
    with pytest.raises(EndpointConnectionError):
        read()
    relay.up()
    assert read() == CONTENT


def test_a_trickling_body_is_slow_but_whole(relay, read):
    relay.inject(faults.trickle(500, after=len(CONTENT) - 200))
    began = time.monotonic()
    assert read() == CONTENT
    assert time.monotonic() - began > 0.35


def test_an_ignored_range_gives_the_whole_object(minio, relay, read):
    relay.inject(faults.ignore_range(minio))
    assert read(Range="bytes=0-7") == CONTENT


def test_no_request_overtakes_what_comes_first(bucket, relay, read):
    def replace():
        time.sleep(0.3)
        bucket.put(KEY, next(versions))

    versions = iter([b"new", b"newer"])
    relay.inject(faults.first(replace))
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda _: read(), range(5))) == [b"new"] * 5


def test_the_cap_is_shared_by_all_connections(relay, read):
    relay.link = Link(10e6)
    began = time.monotonic()
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda _: read(), range(5))) == [CONTENT] * 5
    assert time.monotonic() - began > 0.48


def test_a_certificate_can_be_swapped_for_an_untrusted_one(bucket, relay, tmp_path):
    relay.use_tls(Authority(tmp_path).issue())
    front = Bucket(relay.front, bucket.name)
    front.put(KEY, CONTENT)
    assert front.get(KEY) == CONTENT
    relay.use_tls(Authority(tmp_path, "Another CA").issue())
    with pytest.raises(SSLError):
        front.get(KEY)
