"""Real S3 servers on free loopback ports. Each `*_server` is a context manager that yields a Store.

with minio_server(region="eu-west-1") as store:
    bucket = store.bucket()
    uri = bucket.upload({"config.json": b"{}"}, "org/model")  # "s3://BUCKET/org/model"
    modelstage("check", uri, env=store.env)
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from testbed.process import TOOLS, Process, free_port, wait_until
from testbed.tls import Certificate


class MissingProgramError(Exception):
    """A store's program is not installed. A test that meets this is skipped."""


def program(name: str) -> str:
    """The path of `name`, from the PATH or from where `make programs` installs it."""
    if path := shutil.which(name) or shutil.which(name, path=TOOLS / "conda" / "bin"):
        return path
    raise MissingProgramError(f"{name} is not on the PATH; `make programs` installs it")


@dataclass(frozen=True)
class Credentials:
    access_key: str
    secret_key: str
    token: str | None = None

    @property
    def env(self) -> dict[str, str]:
        """The AWS variables for these credentials. Use as `store.env | credentials.env`."""
        env = {"AWS_ACCESS_KEY_ID": self.access_key, "AWS_SECRET_ACCESS_KEY": self.secret_key}
        return env | ({"AWS_SESSION_TOKEN": self.token} if self.token else {})


ROOT_USER = Credentials("modelstage-root", "throw-away-root-secret")


@dataclass(frozen=True)
class Store:
    """A running server. `name` is moto, minio or seaweedfs; `credentials` may do anything."""

    name: str
    endpoint: str
    region: str = "us-east-1"
    ca_bundle: Path | None = None
    credentials: Credentials = ROOT_USER

    @property
    def env(self) -> dict[str, str]:
        """AWS_ENDPOINT_URL, AWS_DEFAULT_REGION, the two keys and, with TLS, AWS_CA_BUNDLE."""
        env = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_DEFAULT_REGION": self.region, **self.credentials.env}
        return env | ({"AWS_CA_BUNDLE": str(self.ca_bundle)} if self.ca_bundle else {})

    @functools.cached_property
    def client(self) -> Any:
        """A boto3 S3 client with the root credentials."""
        return self.client_as(self.credentials)

    def client_as(self, credentials: Credentials, service: str = "s3") -> Any:
        """A boto3 client that never retries."""
        return boto3.Session().client(
            service,
            endpoint_url=self.endpoint,
            region_name=self.region,
            aws_access_key_id=credentials.access_key,
            aws_secret_access_key=credentials.secret_key,
            aws_session_token=credentials.token,
            verify=str(self.ca_bundle) if self.ca_bundle else True,
            config=Config(
                s3={"addressing_style": "path"},
                retries={"total_max_attempts": 1},
                proxies={},
                max_pool_connections=40,
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def bucket(self, name: str | None = None) -> "Bucket":
        """Create an empty bucket, by default under a new name."""
        name = name or f"b-{uuid.uuid4().hex[:12]}"
        location = {"CreateBucketConfiguration": {"LocationConstraint": self.region}}
        self.client.create_bucket(Bucket=name, **({} if self.region == "us-east-1" else location))
        return Bucket(self, name)


@dataclass(frozen=True)
class Bucket:
    store: Store
    name: str

    def uri(self, prefix: str = "") -> str:
        return f"s3://{self.name}/{prefix}".removesuffix("/")

    def put(self, key: str, body: bytes | Path) -> None:
        """Create or overwrite one object."""
        if isinstance(body, Path):
            self.store.client.upload_file(str(body), self.name, key)
        else:
            self.store.client.put_object(Bucket=self.name, Key=key, Body=body)

    def get(self, key: str) -> bytes:
        return self.store.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key: str) -> None:
        self.store.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix: str = "") -> list[str]:
        pages = self.store.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def upload(self, files: Mapping[str, bytes | Path] | Path, prefix: str = "model") -> str:
        """Upload {path: bytes}, or a directory's files, under `prefix` ("" is the root). Returns its URI."""
        if isinstance(files, Path):
            files = {str(path.relative_to(files)): path for path in files.rglob("*") if path.is_file()}
        keys = [f"{prefix.rstrip('/')}/{path}" if prefix else path for path in files]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.put, keys, files.values()))
        return self.uri(prefix)

    def clear(self, prefix: str = "") -> None:
        """Delete every object under `prefix`."""
        for key in self.keys(prefix):
            self.delete(key)


@contextlib.contextmanager
def _serving(store: Store, command: list[object], env: Mapping[str, str], **popen: Any) -> Iterator[Store]:
    def writable() -> bool:
        # Each of these servers answers HTTP some time before it can store an object,
        # and a fresh SeaweedFS takes many seconds more over its second bucket.
        try:
            for _ in range(2):
                store.bucket().put("probe", os.urandom(4096))
        except (BotoCoreError, ClientError):
            return False
        return True

    with Process(command, env=env, **popen) as server:
        wait_until(writable, 90, process=server, what=f"{store.name} to start")
        try:
            yield store
        finally:
            # Its data is thrown away, so an orderly shutdown would only cost time.
            server.stop(signal.SIGKILL)


def moto_server() -> contextlib.AbstractContextManager[Store]:
    """moto's S3, which needs no program and accepts any credentials."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port]
    return _serving(Store("moto", f"http://127.0.0.1:{port}"), command, {})


def is_installed(name: str) -> bool:
    try:
        return bool(program(name))
    except MissingProgramError:
        return False


@contextlib.contextmanager
def minio_server(
    *, region: str | None = None, domain: str | None = None, tls: Certificate | None = None
) -> Iterator[Store]:
    """MinIO, which checks signatures and policies.

    With `region` it refuses requests signed for another. With `domain` it also takes requests whose Host
    is BUCKET.`domain`; making that name resolve to 127.0.0.1 is up to the caller.
    """
    minio, port = program("minio"), free_port()
    env = {
        "MINIO_ROOT_USER": ROOT_USER.access_key,
        "MINIO_ROOT_PASSWORD": ROOT_USER.secret_key,
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_UPDATE": "off",
        "MINIO_SITE_REGION": region,
        "MINIO_DOMAIN": domain,
    }
    endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    store = Store("minio", endpoint, region or "us-east-1", tls.bundle if tls else None)
    with tempfile.TemporaryDirectory(prefix="minio-") as home:
        certs = tls.cert.parent if tls else f"{home}/certs"
        command = [minio, "server", "--address", f"127.0.0.1:{port}", "--certs-dir", certs, f"{home}/data"]
        with _serving(store, command, env | {"HOME": home}):
            yield store


@contextlib.contextmanager
def seaweedfs_server() -> Iterator[Store]:
    """SeaweedFS's S3 gateway, which checks signatures."""
    weed, port = program("weed"), free_port()
    keys = {"accessKey": ROOT_USER.access_key, "secretKey": ROOT_USER.secret_key}
    root = {"name": "root", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List", "Tagging"]}
    inner = ["master.port", "volume.port", "filer.port"]
    ports = {flag: free_port() for flag in (*inner, *(f"{flag}.grpc" for flag in (*inner, "s3.port")))}
    with tempfile.TemporaryDirectory(prefix="weed-") as home:
        Path(home, "s3.json").write_text(json.dumps({"identities": [root]}))
        command = [
            *(weed, "server", f"-dir={home}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"),
            # Each bucket takes volumes of its own, which cost nothing until they are filled.
            *("-volume.max=1000", "-volume.minFreeSpace=0"),
            *("-s3", f"-s3.port={port}", f"-s3.config={home}/s3.json", "-s3.port.iceberg=0"),
            *(f"-filer.localSocket={home}/filer.sock", f"-s3.localSocket={home}/s3.sock"),
            *(f"-{flag}={number}" for flag, number in ports.items()),
        ]
        store = Store("seaweedfs", f"http://127.0.0.1:{port}")
        try:
            with _serving(store, command, {"HOME": home, "TMPDIR": home}, cwd=home):
                yield store
        finally:
            for number in (port, *ports.values()):  # It puts these in /tmp, whatever it is told.
                for socket in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    socket.unlink()
