"""How the Run:ai streamer is told to reach a bucket. It takes most settings from the environment alone."""

import contextlib
import os
from collections.abc import Iterator

from modelstage.stores.connection import Connection
from modelstage.stores.interface import StreamerAccess
from modelstage.stores.retry import stall_window
from modelstage.stores.s3.credentials import Credentials
from modelstage.stores.s3.hosts import host_switches
from modelstage.stores.s3.proxy import streamer_proxy_variables
from modelstage.stores.s3.tls import bundle_file
from modelstage.system.environment import variable

_MIN_CONNECTION_RATE = 2048  # Bytes a second; below it, the streamer makes the request again.
_CREDENTIAL_VARIABLES = tuple(
    f"AWS_{name}" for name in ("ACCESS", "SECRET", "SESSION", "CONTAINER", "ROLE", "WEB", "PROFILE")
)


@contextlib.contextmanager
def streamer_access(
    bucket: str, connection: Connection, credentials: Credentials | None, timeout: float
) -> Iterator[StreamerAccess]:
    defaults = {
        # Some Ceph releases answer a range with the whole object's checksum, which would fail each read.
        "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
        "RUNAI_STREAMER_S3_LOW_SPEED_LIMIT": str(_MIN_CONNECTION_RATE),
        "RUNAI_STREAMER_S3_REQUEST_TIMEOUT_MS": str(int(1000 * stall_window(timeout))),
    }
    variables: dict[str, str | None] = {
        **{name: variable(name) or value for name, value in defaults.items()},
        # The manifest alone says where the store is.
        **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "RUNAI_STREAMER_S3_ENDPOINT"]),
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true",
        "AWS_DEFAULT_REGION": connection.region,  # Also keeps the SDK from asking the metadata service.
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": str(int(connection.addressing == "virtual")),
        "RUNAI_STREAMER_S3_UNSIGNED": str(int(connection.anonymous)),
        "RUNAI_STREAMER_NO_BOTO3_SESSION": "1",
        **streamer_proxy_variables(connection, bucket),
        **{f"AWS_{name.upper()}": str(on).lower() for name, on in host_switches(connection).items()},
    }
    if connection.anonymous:  # It signs with whatever it finds, unsigned or not.
        variables |= dict.fromkeys(name for name in os.environ if name.startswith(_CREDENTIAL_VARIABLES))
        variables |= dict.fromkeys(["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"], os.devnull)
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
    arguments = {
        "access_key_id": credentials.access_key if credentials else None,
        "secret_access_key": credentials.secret_key if credentials else None,
        "session_token": credentials.token if credentials else None,
        "region_name": connection.region,
        "endpoint": connection.endpoint,
    }
    with bundle_file(connection.ca) if connection.tls else contextlib.nullcontext() as bundle:
        yield StreamerAccess(f"s3://{bucket}/", arguments, variables | {"AWS_CA_BUNDLE": bundle})
