"""Which host serves a bucket, by the rules that AWS gives all its SDKs."""

import functools
import ipaddress
import re
from typing import Any
from urllib.parse import urlsplit

from botocore.endpoint_provider import EndpointProvider
from botocore.exceptions import EndpointResolutionError
from botocore.loaders import create_loader

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.connection import Connection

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
