"""aiobotocore clients with current credentials, and with botocore's own second guesses turned off."""

import asyncio
import contextlib
import functools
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
from modelstage.stores.connection import Connection
from modelstage.stores.s3.body import leave_payload_unsigned, send_body_at_once
from modelstage.stores.s3.credentials import Credentials, resolve_credentials
from modelstage.stores.s3.diagnosis import ErrorResponse
from modelstage.stores.s3.hosts import DESCRIPTIONS, host_switches
from modelstage.stores.s3.proxy import client_proxies
from modelstage.stores.s3.slots import MAX_CONNECTIONS
from modelstage.stores.s3.tls import bundle_file
from modelstage.system.tasks import in_thread

_MIN_CREDENTIAL_SECONDS = 10.0  # On a busy node, walking the chain can outlast a short --timeout.
_DOCUMENTS = {
    "ListObjectsV2": b"ListBucketResult",
    "CreateMultipartUpload": b"UploadId",
    "CompleteMultipartUpload": b"CompleteMultipartUpload",
}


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
                try:
                    # The old one stays open for the requests that are still using it.
                    self._client = Client(await _open(self._bucket, *wanted, self._cleanup), *wanted)
                except OSError as error:
                    if failure := file_limit_failure(error):
                        raise failure from None
                    raise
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
        proxies=client_proxies(connection, bucket),
        **host_switches(connection),
        s3={"addressing_style": connection.addressing},
        ignore_configured_endpoint_urls=True,
        http_session_cls=_DirectSession,
        max_pool_connections=MAX_CONNECTIONS,
        read_timeout=None,  # Each request has our own deadline, which follows --timeout.
        retries={"total_max_attempts": 1, "mode": "standard"},
        # "auto" would ask the instance metadata service.
        defaults_mode="legacy",
        # Many stores reject the newer checksum headers, or answer a range with the whole object's sum.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = aiobotocore.session.get_session()
    session.register_component("data_loader", DESCRIPTIONS)
    try:
        client = await cleanup.enter_async_context(
            session.create_client(
                "s3",
                endpoint_url=connection.endpoint,
                region_name=connection.region,
                aws_access_key_id=credentials and credentials.access_key,
                aws_secret_access_key=credentials and credentials.secret_key,
                aws_session_token=credentials and credentials.token,
                verify=connection.tls and cleanup.enter_context(bundle_file(connection.ca)),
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
