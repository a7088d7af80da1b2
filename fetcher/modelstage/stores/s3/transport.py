"""From what the network did, below HTTP, to a named failure with its remedy."""

import socket
import ssl
from collections.abc import Iterator

import aiohttp

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.connection import Connection
from modelstage.stores.s3.hosts import is_aws
from modelstage.stores.s3.settings import verification_is_off
from modelstage.stores.s3.tls import presented_certificate
from modelstage.stores.statuses import explain_status

_PROXY_REFUSES = "Check the login in HTTPS_PROXY and the hosts that it allows, or put the host in NO_PROXY."
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")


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
        if isinstance(cause, aiohttp.ClientHttpProxyError):
            reason, remedy = explain_status(cause.status) or (Reason.STORE_REFUSED, _PROXY_REFUSES)
            reason = Reason.STORE_UNREACHABLE if reason.transient else reason
            problem = f"{failed}: the proxy answered {cause.status}."
            return ModelstageError(reason, problem, remedy, http_status=cause.status)
        if isinstance(cause, socket.gaierror):
            return ModelstageError(
                Reason.DNS_FAILED,
                f"{failed}: the host name does not resolve ({cause.strerror}).",
                "Check DNS and --region. A directory bucket has a host only in its own region, "
                "and FIPS hosts take neither path style nor a bucket with a dot in its name."
                if is_aws(connection)
                else "Check the endpoint, and DNS. Virtual addressing needs BUCKET.HOST to resolve.",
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
