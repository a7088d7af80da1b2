"""From what a store or the network did, to a named failure with its remedy."""

import email.utils
import html
import re
import socket
import ssl
import time
from collections.abc import Iterator

import aiohttp

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.connection import Connection
from modelstage.stores.interface import SOURCE_CHANGED_REMEDY
from modelstage.stores.s3.credentials import Credentials
from modelstage.stores.s3.settings import is_region, verification_is_off
from modelstage.stores.s3.tls import presented_certificate
from modelstage.system.redaction import safe_text

_BAD_CREDENTIALS = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "TokenRefreshRequired",
    "Unauthorized",
)
_BUSY = ("SlowDown", "RequestTimeout", "Throttling", "ThrottlingException", "RequestLimitExceeded")
_SIGNATURE_V2 = re.compile(
    r"unsupported (authorization|signature)|authorization (mechanism|header).* (not supported|invalid)"
    r"|signature ?version|AWS4-HMAC.* not (supported|implemented)",
    re.IGNORECASE,
)
_WANTS_TLS = re.compile(rb"HTTP request (to an|was sent to) HTTPS|plain HTTP to an SSL", re.IGNORECASE)
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")


class ErrorResponse(Exception):
    """An HTTP answer other than success."""

    def __init__(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.status = status
        self.headers = headers
        self.body = body

    def field(self, name: str) -> str:
        """An element of S3's error document, which proxies do not always leave well formed."""
        match = re.search(f"<{name}>([^<]*)</{name}>", self.body[:65536].decode(errors="replace"))
        return html.unescape(match[1]) if match else ""

    @property
    def region(self) -> str | None:
        """The region that the store says the bucket is in."""
        expected = re.search(r"expecting '([^']+)'", self.field("Message"))
        region = self.headers.get("x-amz-bucket-region") or self.field("Region") or (expected and expected[1])
        return region if region and is_region(region) else None


def explain_response(
    response: ErrorResponse, action: str, connection: Connection, credentials: Credentials | None
) -> ModelstageError:
    code, text = response.field("Code"), response.field("Message")
    answer = f"{response.status} {code}".strip()
    # Masked before it is shortened, or the cut could leave half a secret unrecognised.
    answer = safe_text(answer + (f" ({text})" if text else ""))[:400]
    reason, remedy = _classify(response, code, text, connection)
    if credentials and reason in (Reason.CREDENTIALS_REJECTED, Reason.ACCESS_DENIED):
        remedy += f" The credentials came from: {credentials.origin}."
    problem = f"Could not {action} at {connection.url}: it answered {answer}."
    return ModelstageError(reason, problem, remedy, http_status=response.status, store_code=code)


def _classify(response: ErrorResponse, code: str, text: str, connection: Connection) -> tuple[Reason, str]:
    status = response.status
    if _WANTS_TLS.search(response.body):
        return Reason.SCHEME_MISMATCH, "That port speaks TLS: begin the endpoint with https://."
    if code == "RequestTimeTooSkewed":
        return Reason.CLOCK_SKEWED, f"{_skew(response)}Synchronise this node's and the store's clocks (NTP)."
    if code in _BAD_CREDENTIALS or status == 401:
        return Reason.CREDENTIALS_REJECTED, (
            "Check the access key, the secret and the session token, "
            "and that no proxy rewrites the host or the path."
        )
    if status in (400, 403, 501) and _SIGNATURE_V2.search(f"{code} {text}"):
        return Reason.SIGNATURE_UNSUPPORTED, "The streamer needs Signature Version 4: enable it on the store."
    if code == "NoSuchBucket":
        return Reason.BUCKET_NOT_FOUND, "Check the bucket's name, and that this is the right endpoint."
    if code == "InvalidObjectState":
        return Reason.ACCESS_DENIED, "The object is archived: restore it first."
    if status == 403:
        who = "anonymous readers" if connection.anonymous else "these credentials"
        return Reason.ACCESS_DENIED, (
            f"Grant {who} s3:ListBucket on the folder and s3:GetObject on all below it "
            "(and kms:Decrypt, if it is encrypted)."
        )
    if status in (412, 416) or code == "NoSuchKey":
        return (
            Reason.SOURCE_CHANGED,
            f"It was replaced or deleted since it was listed. {SOURCE_CHANGED_REMEDY}",
        )
    if (status >= 500 and status != 501) or status in (408, 429) or code in _BUSY:
        return Reason.STORE_UNAVAILABLE, "Check the store's health and rate limits, or raise --timeout."
    return Reason.STORE_REFUSED, (
        "Check that the endpoint is the S3 API (not a web console, and without the bucket's name), "
        "and try --addressing and --region."
    )


def _skew(response: ErrorResponse) -> str:
    try:
        theirs = email.utils.parsedate_to_datetime(response.headers["date"]).timestamp()
    except (KeyError, ValueError):
        return ""
    return f"The clocks differ by {abs(theirs - time.time()):.0f} s. "


def explain_transport(error: Exception, action: str, connection: Connection) -> ModelstageError:
    """Name a failure below HTTP. This may shake hands with the server, so it blocks."""
    causes = list(_causes(error))
    url = getattr(error, "kwargs", {}).get("endpoint_url") or connection.url
    failed = f"Could not {action} at {connection.url}"
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            stays_on = "The streamer cannot switch verification off. " if verification_is_off() else ""
            return ModelstageError(
                Reason.TLS_UNTRUSTED,
                f"{failed}: its certificate, {presented_certificate(url) or 'of an unknown issuer'}, "
                f"failed verification ({cause.verify_message}).",
                f"{stays_on}Pass the issuer's CA with --ca-bundle, and use a name that the certificate has.",
            )
        if isinstance(cause, ssl.SSLError) and getattr(cause, "reason", None) in _NOT_TLS:
            return ModelstageError(
                Reason.SCHEME_MISMATCH,
                f"{failed}: that port does not speak TLS.",
                "If the store uses plain HTTP, begin the endpoint with http://.",
            )
        if isinstance(cause, aiohttp.ClientHttpProxyError) and cause.status in (401, 403, 407):
            return ModelstageError(
                Reason.STORE_REFUSED,
                f"{failed}: the proxy answered {cause.status}.",
                "Check the user and password in HTTPS_PROXY, or put the store's host in NO_PROXY.",
            )
        if isinstance(cause, socket.gaierror):
            return ModelstageError(
                Reason.DNS_FAILED,
                f"{failed}: the host name does not resolve ({cause.strerror}).",
                "Check the endpoint's spelling, and DNS. Virtual addressing needs BUCKET.HOST to resolve.",
            )
    if any(isinstance(cause, TimeoutError) for cause in causes):
        return ModelstageError(
            Reason.STORE_STALLED,
            f"{failed}: no answer came, or it stopped or trickled.",
            "Check the store's load, firewalls and network policies, or raise --timeout.",
        )
    refused = any(isinstance(cause, ConnectionRefusedError) for cause in causes)
    if not refused and not connection.tls and presented_certificate(url):
        return ModelstageError(
            Reason.SCHEME_MISMATCH, f"{failed}: that port speaks TLS.", "Begin the endpoint with https://."
        )
    detail = "connection refused" if refused else str(causes[-1]).rstrip(".") or type(causes[-1]).__name__
    return ModelstageError(
        Reason.STORE_UNREACHABLE,
        f"{failed}: {detail}.",
        "Check the endpoint's host and port, that the store is up, and network policies.",
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
