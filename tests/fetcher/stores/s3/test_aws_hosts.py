"""AWS's own host names, imitated on a network that has only loopback. Both clients must use the same one."""

import re
import subprocess
from urllib.parse import urlsplit

import pytest

from modelstage import ModelstageError, stage
from testbed import faults
from testbed.checkpoints import checkpoint
from testbed.relay import Relay
from testbed.stores import minio_server
from testbed.tls import Authority
from tests.fetcher.outcomes import assert_streams
from tests.support.isolation import isolated

REGION = "us-west-2"
EXPRESS = "models--usw2-az1--x-s3"
FIPS, DUAL_STACK = {"AWS_USE_FIPS_ENDPOINT": "true"}, {"AWS_USE_DUALSTACK_ENDPOINT": "true"}
# The bucket, the fetcher's variables, the server's, and the host that both must ask.
CASES = [
    ("models", FIPS, {}, "s3-fips"),
    ("models", DUAL_STACK, {}, "s3.dualstack"),
    ("models", FIPS | DUAL_STACK, FIPS | DUAL_STACK, "s3-fips.dualstack"),
    ("models", FIPS | {"AWS_ENDPOINT_URL": f"https://s3-fips.{REGION}.amazonaws.com"}, FIPS, "s3-fips"),
    (EXPRESS, {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}, {}, "s3express-usw2-az1"),
]
SESSION = b"""<CreateSessionResult><Credentials><SessionToken>session-token</SessionToken>
<SecretAccessKey>session-secret</SecretAccessKey><AccessKeyId>SESSIONKEY</AccessKeyId>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


def resolve_to_loopback(hosts, folder):
    (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(hosts)}\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    for name in ("hosts", "nsswitch.conf"):
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)


def imitate_aws(relay, bucket):
    def to_path_style(exchange):
        url = urlsplit(exchange.target)
        exchange.target = f"/{bucket.name}{url.path}?{url.query}".removesuffix("?")
        del exchange.headers["x-amz-s3session-token"]

    relay.inject(faults.answer(200, SESSION), when=lambda request: "session" in request.query)
    relay.inject(faults.rewrite(relay.store, to_path_style))


@isolated
def test_both_clients_reach_fips_dual_stack_and_express_hosts(tmp_path):
    files = checkpoint()
    hosts = [f"{name}.{label}.{REGION}.amazonaws.com" for name, _, _, label in CASES]
    resolve_to_loopback(set(hosts), tmp_path)
    with minio_server() as minio, Relay(minio, tls=Authority(tmp_path).issue(hosts), port=443) as relay:
        bucket = minio.bucket()
        bucket.upload(files)
        imitate_aws(relay, bucket)
        # Whatever proxy the user has is out of reach here.
        common = (
            {"https_proxy": ""}
            | minio.credentials.env
            | {"AWS_REGION": REGION, "AWS_CA_BUNDLE": relay.env["AWS_CA_BUNDLE"]}
        )

        def run_with(variables, function, *arguments, **options):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in (common | variables).items():
                    patch.setenv(name, value)
                return function(*arguments, **options)

        for number, ((name, fetcher, server, _), host) in enumerate(zip(CASES, hosts, strict=True)):
            relay.requests.clear()
            staged = run_with(fetcher, stage, f"s3://{name}/model", tmp_path / str(number), timeout=20)
            run_with(server, assert_streams, staged, files, relay)
            assert {request.headers["Host"] for request in relay.requests} == {host}, number
            signed = {
                (r.access_key, re.search(r"/([\w-]+/\w+)/aws4_request", r.headers["Authorization"])[1])
                for r in relay.requests
                if "session" not in r.query
            }
            express = ("SESSIONKEY", f"{REGION}/s3express")
            assert signed == {express if name == EXPRESS else (minio.credentials.access_key, f"{REGION}/s3")}

        proxied = {"https_proxy": relay.endpoint, "no_proxy": "localhost"}
        with pytest.raises(ModelstageError, match=r"^bad_setting.*NO_PROXY"):
            run_with(proxied, stage, f"s3://{EXPRESS}/model", tmp_path / "no", timeout=2)
        with pytest.raises(ModelstageError, match=r"^bad_setting.*FIPS"):
            run_with(
                FIPS | {"AWS_REGION": "cn-north-1"}, stage, "s3://models/model", tmp_path / "no", timeout=2
            )
