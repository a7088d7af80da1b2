"""Whether a bucket is reached through the proxy. We decide, since each SDK reads NO_PROXY differently."""

import contextlib
import ipaddress
import re
from urllib.parse import urlsplit
from urllib.request import getproxies

from botocore.utils import is_s3express_bucket

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.connection import Connection
from modelstage.stores.s3.hosts import bucket_urls, is_address
from modelstage.system.environment import variable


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
