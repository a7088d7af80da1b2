"""Users and policies that a real MinIO enforces.

reader = create_user(minio, read_only_policy(bucket, "model"))
modelstage("fetch", uri, dest, env=minio.env | reader.env)
revoke(minio, reader)  # from now on MinIO refuses these keys, and sessions made from them
"""

import json
import secrets
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import urllib3
from minio import MinioAdmin
from minio.credentials import StaticProvider

from testbed.stores import Bucket, Credentials, Store

Policy = dict[str, Any]


def read_only_policy(bucket: Bucket, prefix: str = "", *, deny: Sequence[str] = ()) -> Policy:
    """The least that a model under `prefix` needs: GetObject, and ListObjectsV2 with that prefix.

    `deny` holds key patterns, such as "*.safetensors", that can be listed but not read.
    """
    arn = f"arn:aws:s3:::{bucket.name}"
    keys = f"{prefix.rstrip('/')}/*" if prefix else "*"
    listing = {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [arn]}
    statements = [
        {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [f"{arn}/{keys}"]},
        listing | ({"Condition": {"StringLike": {"s3:prefix": [keys]}}} if prefix else {}),
        *({"Effect": "Deny", "Action": ["s3:GetObject"], "Resource": [f"{arn}/{key}"]} for key in deny),
    ]
    return {"Version": "2012-10-17", "Statement": statements}


def make_public(bucket: Bucket, prefix: str = "") -> None:
    """Let unsigned requests list and read `prefix`."""
    policy = read_only_policy(bucket, prefix)
    policy["Statement"] = [statement | {"Principal": {"AWS": ["*"]}} for statement in policy["Statement"]]
    bucket.store.client.put_bucket_policy(Bucket=bucket.name, Policy=json.dumps(policy))


def create_user(minio: Store, policy: Policy | None = None) -> Credentials:
    """Long-lived keys of a new user, who may do what `policy` allows, or by default anything in S3."""
    user = Credentials(f"user{secrets.token_hex(6)}", secrets.token_hex(20))
    admin = _admin(minio)
    admin.user_add(user.access_key, user.secret_key)
    if policy:
        admin.policy_add(user.access_key, policy=policy)
    admin.policy_set(user.access_key if policy else "readwrite", user=user.access_key)
    return user


def create_session(minio: Store, user: Credentials) -> Credentials:
    """Temporary keys and a session token for `user`, from MinIO's own STS."""
    role = {"RoleArn": "arn:aws:iam::000000000000:role/ignored", "RoleSessionName": "test"}
    issued = minio.client_as(user, "sts").assume_role(**role, DurationSeconds=3600)["Credentials"]
    return Credentials(issued["AccessKeyId"], issued["SecretAccessKey"], issued["SessionToken"])


def revoke(minio: Store, user: Credentials) -> None:
    """Delete `user`. MinIO then answers InvalidAccessKeyId to its keys, AccessDenied to its sessions."""
    _admin(minio).user_remove(user.access_key)


def _admin(minio: Store) -> MinioAdmin:
    url = urlsplit(minio.endpoint)
    return MinioAdmin(
        endpoint=url.netloc,
        credentials=StaticProvider(minio.credentials.access_key, minio.credentials.secret_key),
        region=minio.region,
        secure=url.scheme == "https",
        http_client=urllib3.PoolManager(ca_certs=minio.ca_bundle and str(minio.ca_bundle)),
    )
