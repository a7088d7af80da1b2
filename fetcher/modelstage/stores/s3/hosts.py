"""The way to a bucket, decided once for both clients: its host, the proxy and the trusted certificates.

The host follows the rules that AWS gives all its SDKs. Each SDK would read NO_PROXY differently.
"""

import contextlib
import functools
import ipaddress
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from botocore.endpoint_provider import EndpointProvider
from botocore.exceptions import EndpointResolutionError
from botocore.httpsession import get_cert_path
from botocore.loaders import create_loader
from botocore.utils import is_s3express_bucket

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.integrity import pem
from modelstage.stores.location import Connection
from modelstage.system.environment import variable

DESCRIPTIONS = create_loader()  # Shared, or each client would parse megabytes of JSON again.
# Not all of amazonaws.com: a load balancer there may front any store.
_AWS_HOST = re.compile(r"s3[a-z0-9-]*(\.dualstack)?(\.[a-z]+(-[a-z]+)+-\d+)?\.amazonaws\.com(\.cn)?")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def is_aws(connection: Connection) -> bool:
    return not connection.endpoint or bool(_AWS_HOST.fullmatch(urlsplit(connection.endpoint).hostname or ""))


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def host_switches(connection: Connection) -> dict[str, bool]:
    """Both SDKs refuse these beside an endpoint. Without one, a process may still turn them on for itself."""
    switches = {"use_fips_endpoint": connection.fips, "use_dualstack_endpoint": connection.dual_stack}
    return {name: on is True for name, on in switches.items() if on is True or connection.endpoint}


def bucket_urls(connection: Connection, bucket: str) -> set[str]:
    """There are two only in us-east-1, where botocore asks the global host and the streamer the regional."""
    parameters = {
        "Bucket": bucket,
        "Region": connection.region,
        "Endpoint": connection.endpoint,
        "ForcePathStyle": connection.addressing == "path",
        "UseFIPS": connection.fips is True,
        "UseDualStack": connection.dual_stack is True,
    }
    try:
        return {_rules().resolve_endpoint(**parameters, UseGlobalEndpoint=use).url for use in (False, True)}
    except EndpointResolutionError as error:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"There is no address for the bucket {bucket} in {connection.region}: {error}.",
            "Check the bucket's name, --region, AWS_USE_FIPS_ENDPOINT and AWS_USE_DUALSTACK_ENDPOINT.",
        ) from None


@functools.cache
def _rules() -> Any:
    rules = DESCRIPTIONS.load_service_model("s3", "endpoint-rule-set-1")
    return EndpointProvider(rules, DESCRIPTIONS.load_data("partitions"))


def client_proxies(connection: Connection, bucket: str) -> dict[str, str]:
    """For botocore, which consults NO_PROXY only if it is given none."""
    proxies = {} if exempt_hosts(connection, bucket) else getproxies()
    if is_s3express_bucket(bucket) and urlsplit(connection.url).scheme in proxies:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"{bucket} is a directory bucket, whose session the streamer cannot open through a proxy.",
            f"Allow a direct route to {min(bucket_urls(connection, bucket))} and put its host in NO_PROXY, "
            "or copy the model to a general purpose bucket.",
        )
    return proxies


def streamer_proxy_variables(connection: Connection, bucket: str) -> dict[str, str]:
    """Adds the hosts by their bare names, which the streamer understands."""
    hosts, listed = exempt_hosts(connection, bucket), _no_proxy()
    if not hosts or listed == "*":
        return {}
    return dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join([*hosts, listed]))


def exempt_hosts(connection: Connection, bucket: str) -> list[str]:
    """All of the bucket's hosts, if NO_PROXY covers any, or an empty variable switches the proxy off."""
    entries = _no_proxy().lower().replace(",", " ").split()
    urls = [urlsplit(url) for url in bucket_urls(connection, bucket)]
    places = {(url.hostname or "", url.port or (443 if connection.tls else 80)) for url in urls}
    exempt = any(_covers(entry, *place) for entry in entries for place in places)
    scheme = urlsplit(connection.url).scheme
    switched_off = variable(f"{scheme.upper()}_PROXY") and scheme not in getproxies()
    return sorted(host for host, _ in places) if exempt or switched_off else []


def _no_proxy() -> str:
    return variable("no_proxy", "NO_PROXY") or ""


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, a domain, an address or a network, with or without a port."""
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry):
        return with_port[2] == str(port) and _covers(with_port[1], host, port)
    if entry == "*":
        return True
    if is_address(host):
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
        return False
    return f".{host.rstrip('.')}".endswith(f".{entry.lstrip('*').strip('.')}")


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
        issuer, values = found.issuer.rfc4514_string(), (each.value for each in found.extensions)
        lists = (value for value in values if isinstance(value, x509.SubjectAlternativeName))
        names = ", ".join(str(name.value) for each in lists for name in each) or "no host name"
        return f"issued by {issuer} for {names}, valid until {found.not_valid_after_utc}"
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
