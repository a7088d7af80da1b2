"""Which addressing style a store wants, found out by the first listing."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from botocore.utils import is_s3express_bucket

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import Page
from modelstage.status.logs import log
from modelstage.stores.connection import Connection
from modelstage.stores.s3.hosts import is_address, is_aws

# How a store answers when it looked for the bucket in the wrong part of the URL.
_MISADDRESSED = (
    Reason.BUCKET_NOT_FOUND,
    Reason.STORE_REFUSED,
    Reason.ACCESS_DENIED,
    Reason.CREDENTIALS_REJECTED,
    Reason.SOURCE_CHANGED,
)
_GUESS_SECONDS = 3.0  # The other style's host may never answer, and the refusal is due within five.


async def first_page(
    connection: Connection,
    bucket: str,
    set_style: Callable[[str], None],
    listing: Callable[[bool], Awaitable[Page]],
) -> Page:
    """List in each likely style, and leave set the one that worked. `listing(True)` does not retry."""
    first, *others = _styles(connection, bucket)
    if connection.addressing not in ("auto", first):
        log.warning("addressing_overruled", message=f"This bucket or endpoint allows only {first} style.")
    try:
        set_style(first)
        return await listing(False)
    except ModelstageError as error:
        failure = error
    if failure.reason in _MISADDRESSED:
        for style in others:
            try:
                async with asyncio.timeout(_GUESS_SECONDS):
                    set_style(style)
                    return await listing(True)
            except (ModelstageError, TimeoutError):
                set_style(first)
    if failure.reason is Reason.SOURCE_CHANGED:
        # "No such key" for a listing: the store took the bucket's name for a key.
        raise ModelstageError(
            Reason.STORE_REFUSED,
            failure.problem,
            "Leave the bucket's name out of the endpoint.",
            **failure.facts,
        )
    raise failure


def _styles(connection: Connection, bucket: str) -> list[str]:
    host = urlsplit(connection.url).hostname or ""
    # The SDK falls back to paths in these cases by itself, and the streamer must be told the same.
    if is_address(host) or not re.fullmatch(r"[a-z0-9][a-z0-9.-]+[a-z0-9]", bucket):
        return ["path"]
    if "." in bucket and connection.tls:
        return ["path"]
    if is_aws(connection) and is_s3express_bucket(bucket):
        return ["virtual"]
    if connection.addressing != "auto":
        return [connection.addressing]
    # Several of AWS's hosts, such as those for FIPS, have an address only with a bucket's name in front.
    return ["virtual"] if is_aws(connection) else ["path", "virtual"]
