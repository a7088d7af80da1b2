"""NO_PROXY means the same to our client and to the streamer's."""

import pytest

from modelstage import stage
from modelstage.stores.location import Connection
from modelstage.stores.s3.hosts import exempt_hosts
from testbed.relay import Relay
from tests.fetcher.outcomes import assert_streams


@pytest.fixture(autouse=True)
def _no_proxy_of_the_users(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize(
    ("entry", "exempt"),
    [("127.0.0.1:{port}", True), ("127.0.0.0/8", True), ("127.0.0.1:1", False), ("10.0.0.0/8", False)],
)
def test_both_clients_take_the_same_route(bucket, uri, files, relay, setenv, dest, entry, exempt):
    with Relay(bucket.store) as proxy:
        setenv({"HTTP_PROXY": proxy.endpoint, "NO_PROXY": f"other.test, {entry.format(port=relay.port)}"})
        taken, other = (relay, proxy) if exempt else (proxy, relay)
        assert_streams(stage(uri, dest), files, taken)
    assert not other.requests


@pytest.mark.parametrize("more", [{"http_proxy": ""}, {"no_proxy": "", "NO_PROXY": "127.0.0.1"}])
def test_an_empty_variable_does_not_part_the_clients(bucket, uri, files, relay, setenv, dest, more):
    with Relay(bucket.store) as proxy:
        setenv({"HTTP_PROXY": proxy.endpoint} | more)
        assert_streams(stage(uri, dest), files, relay)
    assert not proxy.requests


@pytest.mark.parametrize(
    ("entry", "endpoint", "region", "exempt"),
    [
        ("*", "https://s3.test", "auto", True),
        ("a.test b.test,S3.Test.", "https://s3.test", "auto", True),
        ("*.test", "https://s3.test", "auto", True),
        (".s3.test:443", "https://s3.test", "auto", True),
        ("models.s3.test", "https://s3.test", "auto", True),
        ("3.test", "https://s3.test", "auto", False),
        ("s3.test:80,,[,/,a:b", "https://s3.test", "auto", False),
        ("0.0.1", "http://127.0.0.1:9000", "auto", False),
        ("10.1.2.3/8", "http://10.0.0.1", "auto", True),
        ("fd00::/8", "http://[fd00::1]:9000", "auto", True),
        ("[fd00::1]:9000", "http://[fd00::1]:9000", "auto", True),
        ("::1", "http://[::1]:9000", "auto", True),
        ("s3.amazonaws.com", None, "us-east-1", True),
        ("s3.us-east-1.amazonaws.com", None, "us-east-1", True),
        ("s3.us-east-1.amazonaws.com", None, "eu-west-1", False),
        (".amazonaws.com.cn", None, "cn-north-1", True),
    ],
)
def test_an_entry_may_be_written_in_any_usual_way(setenv, entry, endpoint, region, exempt):
    setenv({"no_proxy": entry})
    connection = Connection(endpoint=endpoint, region=region, addressing="virtual", anonymous=False)
    assert bool(exempt_hosts(connection, "models")) == exempt
