"""One set of trusted certificates for both clients, and a look at a certificate that is not among them."""

import contextlib
import functools
import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from botocore.httpsession import get_cert_path

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.integrity import pem
from modelstage.system.environment import variable

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def private_certificates(bundles: list[Path]) -> str:
    """What these bundles and this machine trust beyond the public roots.

    It goes into the manifest, so only certificates are taken: a PEM file may also hold a private key.
    """
    found = _system_certificates()
    for bundle in bundles:
        try:
            data = bundle.read_bytes()
            certificates = _certificates(data) or [ssl.DER_cert_to_PEM_cert(data)]
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="".join(certificates))
        except OSError as error:
            cause = "it holds no valid certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise file_limit_failure(error) or ModelstageError(
                Reason.BAD_SETTING,
                f"Cannot use the CA bundle {pem.shown(bundle)}: {cause}.",
                "Mount a PEM file there, or correct --ca-bundle or AWS_CA_BUNDLE.",
            ) from None
        found += certificates
    return "".join(sorted(set(found) - _public_certificates()))


@contextlib.contextmanager
def bundle_file(private: str) -> Iterator[str]:
    """A path to all that we trust. It lives in memory, so a read-only root does no harm."""
    everything = {*_public_certificates(), *_system_certificates(), *_certificates(private.encode())}
    with open(os.memfd_create("modelstage-ca"), "w") as file:
        file.write("".join(sorted(everything)))
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def presented_certificate(url: str) -> str | None:
    """Who issued the server's certificate, and for which names. None if the server speaks no TLS.

    Nothing is sent over this connection.
    """
    from cryptography import x509  # Late: most starts need no cryptography.

    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        text = ssl.get_server_certificate((parts.hostname or "", port), timeout=1.5)
    except OSError:
        return None
    try:
        found = x509.load_pem_x509_certificate(text.encode())
        lists = (
            each.value for each in found.extensions if isinstance(each.value, x509.SubjectAlternativeName)
        )
        names = ", ".join(str(name.value) for each in lists for name in each) or "no host name"
        return (
            f"issued by {found.issuer.rfc4514_string()} for {names}, valid until {found.not_valid_after_utc}"
        )
    except Exception:  # Its errors share no base class.
        return "of an unknown issuer"


@functools.cache
def _public_certificates() -> frozenset[str]:
    return frozenset(_certificates(Path(get_cert_path(True)).read_bytes()))


def _system_certificates() -> list[str]:
    """Those that are not among the public roots."""
    found = set()
    for name in {variable("SSL_CERT_FILE"), variable("REQUESTS_CA_BUNDLE"), *_SYSTEM_BUNDLES}:
        with contextlib.suppress(OSError):
            found.update(_certificates(Path(name).read_bytes()) if name else [])
    return list(filter(_is_sound, found - _public_certificates()))


@functools.cache
def _is_sound(certificate: str) -> bool:
    """One damaged certificate would make the whole bundle unusable."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
    except ssl.SSLError:
        return False
    return True


def _certificates(data: bytes) -> list[str]:
    """Each certificate in one spelling, so that equal ones compare equal."""
    result = []
    for _, text in pem.blocks(data):
        with contextlib.suppress(ValueError):  # Such as a key.
            result.append(ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(text)))
    return result
