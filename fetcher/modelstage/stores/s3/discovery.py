"""The first request, which also finds out the addressing style and region that the store wants."""

import asyncio
import dataclasses
import ipaddress
import re
from urllib.parse import urlsplit

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.stores.s3.responses import Page
from modelstage.stores.s3.store import Store

# How a store answers when it looked for the bucket in the wrong part of the URL.
_MISADDRESSED = (
    Reason.BUCKET_NOT_FOUND,
    Reason.STORE_REFUSED,
    Reason.ACCESS_DENIED,
    Reason.CREDENTIALS_REJECTED,
    Reason.SOURCE_CHANGED,
)
_GUESS_SECONDS = 3.0  # The other style's host may never answer, and the refusal is due within five.


async def first_page(store: Store, prefix: str) -> Page:
    """List the prefix, and leave `store.connection` at what worked."""
    first, *others = _styles(store)
    if store.connection.addressing not in ("auto", first):
        log.warning("addressing_overruled", message="This bucket's name or endpoint allows only path style.")
    try:
        return await _list(store, prefix, first, once=False)
    except ModelstageError as error:
        failure = error
    if failure.reason in _MISADDRESSED:
        for style in others:
            try:
                async with asyncio.timeout(_GUESS_SECONDS):
                    return await _list(store, prefix, style, once=True)
            except (ModelstageError, TimeoutError):
                store.connection = dataclasses.replace(store.connection, addressing=first)
    if failure.reason is Reason.SOURCE_CHANGED:
        # "No such key" for a listing: the store took the bucket's name for a key.
        raise ModelstageError(
            Reason.STORE_REFUSED, failure.problem, "Leave the bucket's name out of the endpoint."
        )
    raise failure


async def _list(store: Store, prefix: str, style: str, *, once: bool) -> Page:
    store.connection = dataclasses.replace(store.connection, addressing=style)
    return await store.list_page(prefix, once=once)


def _styles(store: Store) -> list[str]:
    connection = store.connection
    host = urlsplit(connection.url).hostname or ""
    # The SDK falls back to paths in these cases by itself, and the streamer must be told the same.
    if _is_address(host) or not re.fullmatch(r"[a-z0-9][a-z0-9.-]+[a-z0-9]", store.bucket):
        return ["path"]
    if "." in store.bucket and connection.tls:
        return ["path"]
    if connection.addressing != "auto":
        return [connection.addressing]
    return ["path", "virtual"] if connection.endpoint else ["virtual"]


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
