"""The two clients of a bucket, aiobotocore and the Run:ai streamer, with their own guesses turned off."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import aiobotocore.session
import botocore
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import BotoCoreError
from botocore.parsers import ResponseParserError
from botocore.utils import is_s3express_bucket

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.stores.interface import StreamerAccess
from modelstage.stores.location import Connection
from modelstage.stores.retry import stall_window
from modelstage.stores.s3 import hosts
from modelstage.stores.s3.credentials import Credentials, resolve_credentials
from modelstage.stores.s3.diagnosis import ErrorResponse
from modelstage.stores.s3.writes import leave_payload_unsigned, send_body_at_once
from modelstage.system.environment import variable
from modelstage.system.resources import free_descriptors
from modelstage.system.tasks import in_thread

_MIN_CONNECTION_RATE = 2048  # Bytes a second; below it, the streamer makes the request again.
_CREDENTIAL_VARIABLES = tuple(
    f"AWS_{name}" for name in ("ACCESS", "SECRET", "SESSION", "CONTAINER", "ROLE", "WEB", "PROFILE")
)
_MAX_CONNECTIONS = 64
_FEWEST = 4  # A store that fails a share of all requests is not helped by going lower.
_DESCRIPTORS_PER_SLOT = 4  # One is its connection. The rest are left for files, and for other stores.
_MIN_CREDENTIAL_SECONDS = 10.0  # On a busy node, walking the chain can outlast a short --timeout.
_DOCUMENTS = {
    "ListObjectsV2": b"ListBucketResult",
    "CreateMultipartUpload": b"UploadId",
    "CompleteMultipartUpload": b"CompleteMultipartUpload",
}


@contextlib.contextmanager
def streamer_access(
    bucket: str, connection: Connection, credentials: Credentials | None, timeout: float
) -> Iterator[StreamerAccess]:
    """The streamer takes most of its settings from the environment alone."""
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
        **hosts.streamer_proxy_variables(connection, bucket),
        **{f"AWS_{name.upper()}": str(on).lower() for name, on in hosts.host_switches(connection).items()},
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
    with hosts.bundle_file(connection.ca) if connection.tls else contextlib.nullcontext() as bundle:
        inherited = (int(os.path.basename(bundle)),) if bundle else ()
        yield StreamerAccess(f"s3://{bucket}/", arguments, variables | {"AWS_CA_BUNDLE": bundle}, inherited)


class Slots:
    """How many requests may be under way. They halve when the store throttles, and grow by one a round."""

    def __init__(self) -> None:
        self._most = max(1, min(_MAX_CONNECTIONS, free_descriptors() // _DESCRIPTORS_PER_SLOT))
        self._allowed = float(self._most)
        self._taken = 0
        self._halvings = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[Callable[[], None]]:
        """Wait for a slot. Call what this yields each time that the store throttles the request."""
        async with self._queue:
            while self._taken >= int(self._allowed):
                self._freed.clear()
                await self._freed.wait()
            self._taken += 1
        seen = self._halvings

        def throttled() -> None:
            nonlocal seen
            if seen == self._halvings:  # Requests that are refused together count once.
                self._halvings += 1
                self._allowed = max(min(_FEWEST, self._most), self._allowed / 2)
            seen = self._halvings

        try:
            yield throttled
        finally:
            self._taken -= 1
            self._allowed = min(self._most, self._allowed + 1 / self._allowed)
            self._freed.set()


@dataclass(frozen=True)
class Client:
    """One aiobotocore client, and what it was made from."""

    s3: Any
    connection: Connection
    credentials: Credentials | None


class Clients:
    """Keeps one client current as the connection is corrected and the credentials are renewed."""

    def __init__(self, bucket: str, timeout: float) -> None:
        self._bucket = bucket
        self.credentials: Credentials | None = None
        self._timeout = timeout
        self._client: Client | None = None
        self._cleanup = contextlib.AsyncExitStack()
        self._lock = asyncio.Lock()

    async def current(self, connection: Connection) -> Client:
        async with self._lock:
            if self._client is None:
                await self._resolve(connection)
            wanted = connection, self.credentials
            if self._client is None or (self._client.connection, self._client.credentials) != wanted:
                # The old one stays open for the requests that are still using it.
                try:
                    self._client = Client(await _open(self._bucket, *wanted, self._cleanup), *wanted)
                except OSError as error:
                    raise file_limit_failure(error) or error from None
            return self._client

    async def renew(self, refused: Client) -> bool:
        """Whether there are now other credentials than the refused client's."""
        async with self._lock:
            if self.credentials == refused.credentials:
                await self._resolve(refused.connection)
            return self.credentials != refused.credentials

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _resolve(self, connection: Connection) -> None:
        try:
            async with asyncio.timeout(max(self._timeout, _MIN_CREDENTIAL_SECONDS)):
                self.credentials = await in_thread(lambda: resolve_credentials(connection))
        except TimeoutError:
            raise ModelstageError(
                Reason.STORE_STALLED, "The credential source gave no answer.", "Check the helper or service."
            ) from None


class _DirectSession(AIOHTTPSession):  # type: ignore[misc]
    """Follows no redirect: the streamer would not, and the session token must go to no other host.

    aiobotocore has no setting for that, so this overrides a private method. A contract test holds it.
    """

    async def _get_session(self, proxy_url: str | None) -> Any:
        session = await super()._get_session(proxy_url)
        return SimpleNamespace(request=functools.partial(session.request, allow_redirects=False))


async def _open(
    bucket: str, connection: Connection, credentials: Credentials | None, cleanup: contextlib.AsyncExitStack
) -> Any:
    # botocore knows how a directory bucket is signed for. Elsewhere, a profile might choose a signature
    # that the streamer lacks.
    signature = None if is_s3express_bucket(bucket) else "s3v4"
    config = AioConfig(
        signature_version=signature if credentials else botocore.UNSIGNED,
        proxies=hosts.client_proxies(connection, bucket),
        **hosts.host_switches(connection),
        s3={"addressing_style": connection.addressing},
        ignore_configured_endpoint_urls=True,
        http_session_cls=_DirectSession,
        max_pool_connections=_MAX_CONNECTIONS,
        read_timeout=None,  # Each request has our own deadline, which follows --timeout.
        retries={"total_max_attempts": 1, "mode": "standard"},
        # "auto" would ask the instance metadata service.
        defaults_mode="legacy",
        # Many stores reject the newer checksum headers, or answer a range with the whole object's sum.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = aiobotocore.session.get_session()
    session.register_component("data_loader", hosts.DESCRIPTIONS)
    try:
        client = await cleanup.enter_async_context(
            session.create_client(
                "s3",
                endpoint_url=connection.endpoint,
                region_name=connection.region,
                aws_access_key_id=credentials and credentials.access_key,
                aws_secret_access_key=credentials and credentials.secret_key,
                aws_session_token=credentials and credentials.token,
                verify=connection.tls and cleanup.enter_context(hosts.bundle_file(connection.ca)),
                config=config,
            )
        )
    except (BotoCoreError, ValueError) as error:
        raise ModelstageError(
            Reason.BAD_SETTING, f"Cannot set up the S3 client: {error}.", "Correct that setting."
        ) from None
    client.meta.events.register("before-parse.s3", _raise_error_response)
    # The wildcard puts it ahead of botocore's own handlers for S3.
    client.meta.events.register("before-parse.*.*", _refuse_other_documents)
    client.meta.events.register("before-sign.s3", leave_payload_unsigned)
    client.meta.events.register("before-sign.s3", send_body_at_once)
    return client


def _refuse_other_documents(operation_model: Any, response_dict: dict[str, Any], **_: Any) -> None:
    """botocore would take a login page for a server error, or for a write that succeeded."""
    body, name = response_dict["body"], operation_model.name
    if response_dict["status_code"] >= 300 or name == "GetObject" or b"<Error" in body:
        return
    if _DOCUMENTS.get(name, b"") not in body or (name not in _DOCUMENTS and b"<html" in body.lower()):
        raise ResponseParserError


def _raise_error_response(response_dict: dict[str, Any], **_: Any) -> None:
    """Take failures before botocore's region redirector does: it would send a HeadBucket."""
    if response_dict["status_code"] >= 300:
        raise ErrorResponse(
            response_dict["status_code"], dict(response_dict["headers"]), response_dict["body"]
        )
