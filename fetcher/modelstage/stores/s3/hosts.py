"""Which host serves a bucket, by the rules that AWS gives all its SDKs, and whether through the proxy.

We decide about the proxy, since each SDK reads NO_PROXY differently.
"""

import contextlib
import functools
import ipaddress
import re
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from botocore.endpoint_provider import EndpointProvider
from botocore.exceptions import EndpointResolutionError
from botocore.loaders import create_loader
from botocore.utils import is_s3express_bucket

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.connection import Connection
from modelstage.system.environment import variable

DESCRIPTIONS = create_loader()  # Shared, or each client would parse megabytes of JSON again.
# Not all of amazonaws.com: a load balancer there may front any store.
_AWS_HOST = re.compile(r"s3[a-z0-9-]*(\.dualstack)?(\.[a-z]+(-[a-z]+)+-\d+)?\.amazonaws\.com(\.cn)?")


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
    """Adds the hosts by their bare names, which the streamer understands, and keeps the rest for others."""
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
