"""The one credential chain. Both our client and the streamer are handed what it resolves."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.stores import kserve
from modelstage.stores.location import Connection
from modelstage.stores.s3.hosts import bundle_file
from modelstage.stores.s3.settings import Profile
from modelstage.system.environment import clean, variable
from modelstage.system.redaction import remember_secrets

_BAD_ANSWER = (ValueError, KeyError, AttributeError, TypeError)  # botocore trusts what a helper prints.
_NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError)
_REMEDY = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a service account role. "
    "For a public bucket, pass --anonymous."
)


@dataclass(frozen=True)
class Credentials:
    """Keys, and the name of their source."""

    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)
    origin: str


class _Session(botocore.session.Session):  # type: ignore[misc]
    """Keeps the S3 endpoint away from STS, to which AWS_ENDPOINT_URL would also apply."""

    def __init__(self, connection: Connection, cleanup: contextlib.ExitStack) -> None:
        self._sts = variable("AWS_ENDPOINT_URL_STS") or Profile().service_endpoint("sts")
        self._connection = connection
        self._cleanup = cleanup
        super().__init__()

    def create_client(self, service_name: str, **arguments: Any) -> Any:
        ours = Config(
            ignore_configured_endpoint_urls=True,
            connect_timeout=5,
            read_timeout=10,
            retries={"total_max_attempts": 1},
        )
        arguments["config"] = (arguments.get("config") or Config()).merge(ours)
        arguments["region_name"] = arguments.get("region_name") or self._connection.region
        arguments["verify"] = self._cleanup.enter_context(bundle_file(self._connection.ca))
        if service_name == "sts":
            arguments["endpoint_url"] = self._sts
        return super().create_client(service_name, **arguments)


def resolve_credentials(connection: Connection) -> Credentials | None:
    """Walk the chain afresh, so that rotated files and expired tokens are noticed. This blocks."""
    if connection.anonymous:
        return None
    storage = kserve.storage_config()
    if "access_key_id" in storage and "secret_access_key" in storage:
        found = storage["access_key_id"], storage["secret_access_key"], storage.get("session_token")
        origin = "STORAGE_CONFIG"
    else:
        found, origin = _from_chain(connection)
    access_key, secret_key, token = (clean(value) for value in found)
    remember_secrets(secret_key, token)
    in_headers = f"{access_key}{token}"
    if not access_key or not secret_key or not (in_headers.isascii() and in_headers.isprintable()):
        raise ModelstageError(
            Reason.CREDENTIALS_MISSING, f"The credentials from {origin} are empty or malformed.", _REMEDY
        )
    return Credentials(access_key, secret_key, token, origin)


def _from_chain(connection: Connection) -> tuple[tuple[str, str, str | None], str]:
    _remember_identity_tokens()
    try:
        with contextlib.ExitStack() as cleanup:
            chain = _Session(connection, cleanup).get_credentials()
            frozen = chain.get_frozen_credentials() if chain else None
    except (exceptions.BotoCoreError, exceptions.ClientError, OSError, RuntimeError, *_BAD_ANSWER) as error:
        raise file_limit_failure(error) or _explain(error) from None
    if frozen is None:
        raise ModelstageError(Reason.CREDENTIALS_MISSING, "No S3 credentials were found.", _REMEDY)
    return (frozen.access_key, frozen.secret_key, frozen.token), chain.method


def _remember_identity_tokens() -> None:
    """A service that refuses one may quote it."""
    remember_secrets(variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"))
    identity = variable("AWS_WEB_IDENTITY_TOKEN_FILE") or Profile().get("web_identity_token_file")
    for path in filter(None, [identity, variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")]):
        with contextlib.suppress(OSError, ValueError):
            remember_secrets(Path(path).read_text().strip())


def _explain(error: Exception) -> ModelstageError:
    reason, problem, remedy = Reason.CREDENTIALS_MISSING, f"Could not get credentials: {error}.", _REMEDY
    provider = error.kwargs["provider"] if isinstance(error, exceptions.CredentialRetrievalError) else None
    status = 0
    if provider == "custom-process" or isinstance(error, _BAD_ANSWER):
        # These quote the helper's output, which may hold a secret that we cannot recognise.
        problem = "The credential helper failed, or gave an answer that is not valid."
        remedy = "Run the profile's credential_process by hand, or check the credentials endpoint."
    elif isinstance(error, exceptions.SSLError):
        reason, remedy = Reason.TLS_UNTRUSTED, "Pass that service's CA with --ca-bundle."
    elif provider == "container-role" or isinstance(error, _NO_ANSWER):
        reason, remedy = Reason.STORE_UNREACHABLE, "Check the route to STS or to the credentials endpoint."
    elif isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code")
        if status >= 500 or status == 429 or code in ("Throttling", "IDPCommunicationError"):
            reason, remedy = Reason.STORE_UNAVAILABLE, "Check the state of STS."
        else:
            reason = Reason.CREDENTIALS_REJECTED
            remedy = "Check the role, its trust policy and the identity token."
    return ModelstageError(reason, problem, remedy, http_status=status)
