"""Each source of credentials and each policy, against a MinIO that checks them."""

import contextlib
import json

import pytest

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.stores.s3.credentials import _Session
from modelstage.stores.s3.settings import resolve_connection
from modelstage.system.redaction import safe_text
from testbed import faults
from testbed.checkpoints import read_files, write_files
from testbed.relay import Relay
from testbed.tls import Authority
from tests.fetcher.outcomes import assert_streams, logged, on_disk, staged_form
from tests.support.accounts import create_session, create_user, make_public, read_only_policy, revoke
from tests.support.sts import CredentialService

pytestmark = pytest.mark.usefixtures("minio")


@pytest.fixture
def keyless(uri, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def sts(minio, bucket, tmp_path):
    with CredentialService(minio, tmp_path, policy=read_only_policy(bucket, "model")) as service:
        yield service


def ini(keys, profile="default"):
    lines = [f"[{profile}]", *(f"{name.lower()} = {value}" for name, value in keys.env.items())]
    return "\r\n".join(lines).encode()


def provide(way, user, minio, home):
    """Leave the user's keys in one of the usual places. Returns the variables that point there."""
    session = create_session(minio, user)
    answer = {"Version": 1, "AccessKeyId": session.access_key, "SecretAccessKey": session.secret_key}
    storage = {"type": "s3", "access_key_id": user.access_key, "secret_access_key": user.secret_key}
    places = {
        ".aws/credentials": ini(user, "reader"),
        ".aws/config": f"[profile helped]\ncredential_process = cat {home}/answer\n".encode(),
        "answer": json.dumps(answer | {"SessionToken": session.token}).encode(),
        "vault/aws": ini(session),
    }
    write_files(places, home)
    return {
        "keys": user.env,
        "session": session.env,
        "profile": {"AWS_PROFILE": "reader"},
        "process": {"AWS_PROFILE": "helped"},
        "vault": {"AWS_SHARED_CREDENTIALS_FILE": home / "vault/aws"},
        "kserve": {"STORAGE_CONFIG": json.dumps(storage)},
    }[way]


@pytest.mark.parametrize(
    ("way", "origin"),
    [
        ("keys", "env"),
        ("session", "env"),
        ("profile", "shared-credentials-file"),
        ("process", "custom-process"),
        ("vault", "shared-credentials-file"),
        ("kserve", "STORAGE_CONFIG"),
    ],
)
def test_stored_keys_with_the_least_policy_work_for_both_clients(
    keyless, minio, bucket, uri, files, relay, dest, home, setenv, caplog, way, origin
):
    setenv(provide(way, create_user(minio, read_only_policy(bucket, "model")), minio, home))
    staged = stage(uri, dest)
    assert logged(caplog, "connected")[0]["credentials"] == origin
    assert {request.method for request in relay.requests} == {"GET"}
    assert_streams(staged, files, relay)
    assert len({request.access_key for request in relay.requests}) == 1
    assert {request.status for request in relay.requests} <= {200, 206}


@pytest.mark.parametrize(
    ("kind", "origin"), [("web_identity", "assume-role-with-web-identity"), ("container", "container-role")]
)
def test_issued_keys_work_for_both_clients_and_are_renewed(
    keyless, sts, uri, files, relay, dest, setenv, caplog, kind, origin
):
    setenv(getattr(sts, f"{kind}_env"))
    relay.inject(faults.call(sts.rotate), when=faults.reads("/config.json"), times=1)
    staged = stage(uri, dest)
    assert on_disk(dest) == staged_form(files)
    assert logged(caplog, "connected")[0]["credentials"] == origin
    assert {request.kind for request in sts.requests} == {kind}
    refused, *_, accepted = filter(faults.reads("/config.json"), relay.requests)
    assert (refused.status, accepted.status) == (403, 200)
    assert refused.access_key != accepted.access_key
    assert_streams(staged, files, relay)
    assert {r.access_key for r in relay.requests} <= {r.issued.access_key for r in sts.requests}
    assert not any(request.method == "POST" for request in relay.requests)


@pytest.mark.parametrize("way", ["vault", "process"])
def test_a_file_that_is_rendered_again_is_read_again(
    keyless, minio, uri, files, relay, dest, home, setenv, way
):
    old = create_user(minio)
    setenv(provide(way, old, minio, home))

    def rotate():
        provide(way, create_user(minio), minio, home)
        revoke(minio, old)

    relay.inject(faults.call(rotate), when=faults.reads("/config.json"), times=1)
    stage(uri, dest)
    assert on_disk(dest) == staged_form(files)
    assert [r.status for r in filter(faults.reads("/config.json"), relay.requests)] == [403, 200]


def test_the_s3_endpoint_is_never_used_for_sts(uri):
    # The client is only built: to use it would leave loopback.
    with contextlib.ExitStack() as cleanup:
        client = _Session(resolve_connection(Options()), cleanup).create_client("sts")
        assert client.meta.endpoint_url == "https://sts.us-east-1.amazonaws.com"


def test_a_refused_identity_token_is_final(keyless, sts, uri, relay, setenv, refused):
    setenv(sts.web_identity_env)
    sts.token = "another"
    assert "Not authorized to assume this role" in refused("credentials_rejected", uri)
    assert (len(sts.requests), relay.requests) == (1, [])


def test_fresh_keys_without_permission_are_not_tried_for_ever(keyless, sts, bucket, relay, setenv, refused):
    setenv(sts.web_identity_env)
    refused("access_denied", bucket.uri("elsewhere"))
    assert len(relay.requests) == 3


def test_a_refusal_says_where_the_keys_came_from(minio, uri, setenv, refused):
    setenv({"AWS_SECRET_ACCESS_KEY": "not-the-secret"})
    assert refused("credentials_rejected", uri).endswith("came from: env.")


def test_an_identity_token_is_masked_like_a_key(keyless, sts, uri, setenv, dest):
    setenv(sts.web_identity_env)
    stage(uri, dest)
    assert safe_text(f"Bad token {sts.token}") == "Bad token ***"


@pytest.mark.parametrize("script", ["echo hunter2-secret >&2; exit 1", "echo null", "echo [1]"])
def test_a_failing_helper_is_named_without_its_output(keyless, uri, home, refused, script):
    helper = f"[default]\ncredential_process = sh -c '{script}'\n".encode()
    write_files({".aws/config": helper}, home)
    message = refused("credentials_missing", uri)
    assert "credential_process" in message
    assert "hunter2" not in message


def test_half_a_key_pair_is_named(uri, setenv, refused):
    setenv({"AWS_SECRET_ACCESS_KEY": "\n"})
    assert "AWS_SECRET_ACCESS_KEY" in refused("credentials_missing", uri)


def test_a_public_bucket_is_never_a_silent_fallback(keyless, uri, bucket, relay, refused):
    make_public(bucket, "model")
    assert "--anonymous" in refused("credentials_missing", uri)
    assert relay.requests == []


def test_anonymous_ignores_keys_in_the_environment_for_both_clients(uri, files, bucket, relay, dest, setenv):
    make_public(bucket, "model")
    setenv({"AWS_SECRET_ACCESS_KEY": "for-another-store"})
    assert_streams(stage(uri, dest, anonymous=True), files, relay)
    assert {request.access_key for request in relay.requests} == {None}


def test_anonymous_on_a_private_bucket_is_named(uri, refused):
    assert "anonymous readers" in refused("access_denied", uri, anonymous=True)


def test_unreadable_shards_fail_in_the_fetcher_also_on_a_rerun(minio, uri, bucket, setenv, refused, tmp_path):
    earlier = stage(uri, tmp_path / "earlier").path
    before = read_files(earlier)
    setenv(create_user(minio, read_only_policy(bucket, "model", deny=["*00002-of*"])).env)
    assert f"{uri}/model-00002-of-00003.safetensors" in refused("access_denied", uri)
    with pytest.raises(ModelstageError, match=r"^access_denied: .*00002-of"):
        stage(uri, earlier)
    assert read_files(earlier) == before


def test_a_key_that_no_header_could_carry_is_named(uri, setenv, refused):
    setenv({"AWS_ACCESS_KEY_ID": "\u201ckey\u201d"})
    assert "from env are empty or malformed" in refused("credentials_missing", uri)


@pytest.mark.parametrize("slug", ["store_unavailable", "store_unreachable", "tls_untrusted"])
def test_a_token_service_that_fails_is_named(slug, keyless, sts, minio, uri, setenv, refused, tmp_path):
    with Relay(minio) as service:
        service.inject(faults.reset() if slug == "store_unreachable" else faults.error(503))
        if slug == "tls_untrusted":
            service.use_tls(Authority(tmp_path).issue())
        setenv(sts.web_identity_env | {"AWS_ENDPOINT_URL_STS": service.endpoint})
        assert refused(slug, uri, timeout=0.5).startswith("Could not get credentials")


@pytest.mark.slow
def test_a_helper_that_gives_no_answer_is_named(keyless, uri, home, refused):
    write_files({".aws/config": b"[default]\ncredential_process = sleep 12\n"}, home)
    assert "gave no answer" in refused("store_stalled", uri, timeout=1)
