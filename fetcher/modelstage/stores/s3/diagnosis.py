"""From what a store answered, or what the network did below HTTP, to a named failure with its remedy."""

import html
import re
import socket
import ssl
from collections.abc import Iterator

import aiohttp

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.interface import SOURCE_CHANGED_REMEDY
from modelstage.stores.location import Connection
from modelstage.stores.retry import FULL, clock_ahead, explain_status, stated_wait
from modelstage.stores.s3.credentials import Credentials
from modelstage.stores.s3.hosts import is_aws, presented_certificate
from modelstage.stores.s3.settings import is_region, verification_is_off
from modelstage.system.redaction import safe_text

CONFLICT = "ConditionalRequestConflict|OperationAborted"
KMS_REMEDY = (
    "Check that the object's KMS key is enabled, and that its policy grants the reader kms:Decrypt "
    "(a writer, kms:GenerateDataKey). That takes credentials and TLS."
)
_BAD_CREDENTIALS = re.compile(
    r"Invalid(AccessKeyId|Token|TokenId|ClientTokenId|Security)|SignatureDoesNotMatch"
    r"|ExpiredToken|TokenRefreshRequired|Unauthorized"
)
# S3 passes on the codes of other services, such as KMS.ThrottlingException, and not always under a 503.
_THROTTLED = re.compile(r"SlowDown(?!Read|Write)|Throttl|TooManyRequests|(Request|Rate)LimitExceeded")
_BUSY = re.compile(r"SlowDown|Timeout|Internal|Unavailable")
_FULL = re.compile(
    r"Quota|StorageFull|Insufficient(Capacity|Storage)|[Nn]o space left|[Ss]torage cap exceeded"
)
_WRITE_FAULTS = {
    "BadDigest|(Checksum|SHA256)Mismatch|IncompleteBody": (
        Reason.STORE_UNAVAILABLE,
        "The bytes did not arrive as sent: check the network and any proxy.",
    ),
    CONFLICT: (Reason.STORE_UNAVAILABLE, "Something else is writing the same key: wait for it to end."),
    "NoSuchUpload": (
        Reason.STORE_REFUSED,
        "Another writer or a lifecycle rule ended the upload: run this again.",
    ),
    "EntityTooLarge": (Reason.STORE_REFUSED, "Raise the store's limit on an object's size."),
    "^AccessDenied": (
        Reason.ACCESS_DENIED,
        "Use credentials that have s3:PutObject on all below the folder (and kms:GenerateDataKey and "
        "kms:Decrypt, if the bucket encrypts with KMS). If the bucket's policy demands an encryption header, "
        "grant s3:GetEncryptionConfiguration, and make any key that it demands the bucket's default.",
    ),
}
# Refusals that have no code of their own, by what the code and the text say.
_OBSTACLES = {
    r"^InvalidObjectState ": "The object is archived: restore it first.",
    r"stored using a form of Server Side Encryption|\bSSE-C\b": (
        "The object is encrypted with a customer's key (SSE-C), which the streamer cannot send: "
        "copy it with SSE-S3 or SSE-KMS instead."
    ),
    r"^KMS|\bkms:[A-Z]|AWS KMS": KMS_REMEDY,
    r"s3express:CreateSession": "Grant s3express:CreateSession on the directory bucket.",
}
_SIGNATURE_V2 = re.compile(
    r"unsupported (authorization|signature)|authorization (mechanism|header).* (not supported|invalid)"
    r"|signature ?version|AWS4-HMAC.* not (supported|implemented)",
    re.IGNORECASE,
)
_LONG_HEADERS = re.compile(rb"Header Or Cookie Too Large|HeaderSectionTooLarge")  # Both come as a 400.
_WANTS_TLS = re.compile(rb"HTTP request (to an|was sent to) HTTPS|plain HTTP to an SSL", re.IGNORECASE)
_PROXY_REFUSES = "Check the login in HTTPS_PROXY and the hosts that it allows, or put the host in NO_PROXY."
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
    def throttled(self) -> bool:
        """Whether the store works, and asks for fewer requests. MinIO's SlowDownRead means lost drives."""
        return self.status == 429 or bool(_THROTTLED.search(self.field("Code")))

    @property
    def busy(self) -> bool:
        """Whether the same request may succeed later."""
        reason, _ = explain_status(self.status) or (Reason.STORE_REFUSED, "")
        return reason.transient or self.throttled or bool(_BUSY.search(self.field("Code")))

    @property
    def region(self) -> str | None:
        """The region that the store says the bucket is in."""
        expected = re.search(r"expecting '([^']+)'", self.field("Message"))
        region = self.headers.get("x-amz-bucket-region") or self.field("Region") or (expected and expected[1])
        return region if region and is_region(region) else None


def explain_response(
    response: ErrorResponse, verb: str, uri: str, connection: Connection, credentials: Credentials | None
) -> ModelstageError:
    code, target = response.field("Code"), response.headers.get("location", "").partition("?")[0]
    text = response.field("Message") or (f"to {target}" if target else response.field("title").strip())
    answer = f"{response.status} {code}".strip()
    # Masked before it is shortened, or the cut could leave half a secret unrecognised.
    answer = safe_text(answer + (f" ({text})" if text else ""))[:400]
    reason, remedy = _classify(response, code, text, connection, verb)
    if credentials and reason in (Reason.CREDENTIALS_REJECTED, Reason.ACCESS_DENIED):
        remedy += f" The credentials came from: {credentials.origin}."
    problem = f"Could not {verb} {uri} at {connection.url}: it answered {answer}."
    wait = stated_wait(response.headers)
    return ModelstageError(
        reason, problem, remedy, http_status=response.status, store_code=code, retry_after=wait
    )


def _classify(
    response: ErrorResponse, code: str, text: str, connection: Connection, verb: str
) -> tuple[Reason, str]:
    status = response.status
    if _WANTS_TLS.search(response.body):
        return Reason.SCHEME_MISMATCH, "That port speaks TLS: begin the endpoint with https://."
    if code == "RequestTimeTooSkewed":
        ahead = clock_ahead(response.headers)
        skew = f"The clocks differ by {abs(ahead):.0f} s. " if ahead else ""
        return Reason.CLOCK_SKEWED, f"{skew}Synchronise this node's and the store's clocks (NTP)."
    if status in (401, 403) and response.body and not code:
        return Reason.ACCESS_DENIED if status == 403 else Reason.CREDENTIALS_REJECTED, (
            "That answer is not S3's: a proxy, a firewall or a CDN blocks the request, or wants a login. "
            "Have it let this client through, or bypass it."
        )
    if _BAD_CREDENTIALS.fullmatch(code) or status == 401:
        return Reason.CREDENTIALS_REJECTED, (
            "Check the access key, the secret and the session token, "
            "and that no proxy rewrites the host or the path."
        )
    if response.throttled:
        limits = "KMS's request quota" if code.startswith("KMS") else "the rate limits"
        return Reason.STORE_UNAVAILABLE, f"Requests are being throttled: check {limits}, or raise --timeout."
    if _FULL.search(f"{code} {text}"):
        return Reason.STORE_REFUSED, FULL
    if _BUSY.search(code) and status < 500:
        return Reason.STORE_UNAVAILABLE, "Check the store's health and the network, or raise --timeout."
    for sign, remedy in _OBSTACLES.items():
        if re.search(sign, f"{code} {text}") and not response.busy:
            return Reason.ACCESS_DENIED, remedy
    if status in (400, 403, 501) and _SIGNATURE_V2.search(f"{code} {text}"):
        return Reason.SIGNATURE_UNSUPPORTED, "The streamer needs Signature Version 4: enable it on the store."
    if code == "NoSuchBucket":
        return Reason.BUCKET_NOT_FOUND, "Check the bucket's name, and that this is the right endpoint."
    for sign, found in _WRITE_FAULTS.items():
        if verb == "write" and re.search(sign, "AccessDenied" if status == 403 else code):
            return found
    if status == 403:
        who = "anonymous readers" if connection.anonymous else "these credentials"
        return Reason.ACCESS_DENIED, (
            f"Grant {who} s3:ListBucket on the folder and s3:GetObject on all below it "
            "(and kms:Decrypt, if it is encrypted; for a directory bucket, s3express:CreateSession). "
            "A Requester Pays bucket refuses in the same way, and cannot be streamed: copy the model out."
        )
    if code == "NoSuchKey" or (verb == "read" and code == "InvalidRange"):
        remedy = f"It was replaced or deleted since it was listed. {SOURCE_CHANGED_REMEDY}"
        return Reason.SOURCE_CHANGED, remedy
    return explain_status(431 if _LONG_HEADERS.search(response.body) else status) or (
        Reason.STORE_REFUSED,
        "Check that the endpoint is the S3 API (not a web console, and without the bucket's name), "
        "and try --addressing and --region.",
    )


def explain_transport(error: Exception, action: str, connection: Connection) -> ModelstageError:
    """Name a failure below HTTP. This may shake hands with the server, so it blocks."""
    causes = list(_causes(error))
    url = getattr(error, "kwargs", {}).get("endpoint_url") or connection.url

    def failure(reason: Reason, fault: str, remedy: str, status: int = 0) -> ModelstageError:
        problem = f"Could not {action} at {connection.url}: {fault}."
        return ModelstageError(reason, problem, remedy, http_status=status)

    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            certificate = presented_certificate(url) or "of an unknown issuer"
            fault = f"its certificate, {certificate}, failed verification ({cause.verify_message})"
            stays_on = "The streamer cannot switch verification off. " if verification_is_off() else ""
            remedy = "Pass the issuer's CA with --ca-bundle, and use a name that the certificate has."
            return failure(Reason.TLS_UNTRUSTED, fault, stays_on + remedy)
        if isinstance(cause, ssl.SSLError) and getattr(cause, "reason", None) in _NOT_TLS:
            remedy = "If the store uses plain HTTP, begin the endpoint with http://."
            return failure(Reason.SCHEME_MISMATCH, "that port does not speak TLS", remedy)
        if isinstance(cause, aiohttp.ClientHttpProxyError):
            reason, remedy = explain_status(cause.status) or (Reason.STORE_REFUSED, _PROXY_REFUSES)
            reason = Reason.STORE_UNREACHABLE if reason.transient else reason
            return failure(reason, f"the proxy answered {cause.status}", remedy, cause.status)
        if isinstance(cause, socket.gaierror):
            remedy = (
                "Check DNS and --region. A directory bucket has a host only in its own region, "
                "and FIPS hosts take neither path style nor a bucket with a dot in its name."
                if is_aws(connection)
                else "Check the endpoint, and DNS. Virtual addressing needs BUCKET.HOST to resolve."
            )
            return failure(Reason.DNS_FAILED, f"the host name does not resolve ({cause.strerror})", remedy)
    if any(isinstance(cause, TimeoutError) for cause in causes):
        remedy = "Check the store's load, firewalls and network policies, or raise --timeout."
        return failure(Reason.STORE_STALLED, "no answer came, or it stopped or trickled", remedy)
    refused = any(isinstance(cause, ConnectionRefusedError) for cause in causes)
    if not refused and not connection.tls and presented_certificate(url):
        return failure(Reason.SCHEME_MISMATCH, "that port speaks TLS", "Begin the endpoint with https://.")
    fault = "connection refused" if refused else str(causes[-1]).rstrip(".") or type(causes[-1]).__name__
    remedy = "Check the endpoint's host and port, that the store is up, and network policies."
    return failure(Reason.STORE_UNREACHABLE, fault, remedy)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
