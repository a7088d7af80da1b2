"""MinIO really enforces the policies and revocations that the credential tests rely on."""

import boto3
import pytest
from botocore.exceptions import ClientError

from testbed.process import http
from tests.support.accounts import create_user, make_public, read_only_policy, revoke
from tests.support.sts import CredentialService


def test_a_policy_binds_until_its_user_is_revoked(minio, bucket):
    bucket.upload({"config.json": b"{}", "model.safetensors": b""})
    user = create_user(minio, read_only_policy(bucket, "model", deny=["*.safetensors"]))
    client = minio.client_as(user)
    assert client.list_objects_v2(Bucket=bucket.name, Prefix="model/")["KeyCount"] == 2
    assert client.get_object(Bucket=bucket.name, Key="model/config.json")["Body"].read() == b"{}"
    with pytest.raises(ClientError, match="AccessDenied"):
        client.get_object(Bucket=bucket.name, Key="model/model.safetensors")
    with pytest.raises(ClientError, match="AccessDenied"):
        client.list_objects_v2(Bucket=bucket.name)
    revoke(minio, user)
    with pytest.raises(ClientError, match="InvalidAccessKeyId"):
        client.get_object(Bucket=bucket.name, Key="model/config.json")


def test_only_a_public_bucket_answers_unsigned_requests(minio, bucket):
    bucket.put("key", b"text")
    url = f"{minio.endpoint}/{bucket.name}/key"
    assert http(url)[0] == 403
    make_public(bucket)
    assert http(url) == (200, "text")


@pytest.mark.parametrize("kind", ["web_identity", "container"])
def test_issued_credentials_work_until_they_are_rotated(minio, bucket, setenv, tmp_path, kind):
    with CredentialService(minio, tmp_path) as service:
        setenv(getattr(service, f"{kind}_env") | {"AWS_DEFAULT_REGION": minio.region})
        first = boto3.Session().client("s3", endpoint_url=minio.endpoint)
        first.list_objects_v2(Bucket=bucket.name)
        service.rotate()
        with pytest.raises(ClientError, match="AccessDenied"):
            first.list_objects_v2(Bucket=bucket.name)
        boto3.Session().client("s3", endpoint_url=minio.endpoint).list_objects_v2(Bucket=bucket.name)
    assert {request.kind for request in service.requests} == {kind}
    assert len({request.issued for request in service.requests}) == 2
