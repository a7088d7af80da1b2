"""What the relay can do to a request, and predicates that choose the requests.

relay.inject(faults.error(503, "SlowDown"), when=faults.is_listing, times=3)
relay.inject(faults.stall(after=1000), when=faults.from_streamer, skip=2, times=1)
relay.inject(faults.call(lambda: bucket.put(key, other)), when=faults.reads("00002-of"), times=1)

A fault is any function that changes an Exchange; a predicate is any function of a Request.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from xml.sax.saxutils import escape

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from testbed.exchange import Exchange, Request
from testbed.stores import Store

Fault = Callable[[Exchange], None]
Predicate = Callable[[Request], bool]


def is_listing(request: Request) -> bool:
    return request.method == "GET" and "list-type" in request.query


def reads(text: str = "") -> Predicate:
    """GETs of objects whose path contains `text`."""
    return lambda request: request.method == "GET" and not is_listing(request) and text in request.path


def from_streamer(request: Request) -> bool:
    """Sent by the Run:ai streamer's native client, not by Python."""
    agent = request.headers.get("User-Agent", "")
    return "CRTS3NativeClient" in agent or "aws-sdk-cpp" in agent


def streams_over(size: int) -> Predicate:
    """The streamer's reads of more than `size` bytes. It also asks for short remainders, in any order."""

    def chosen(request: Request) -> bool:
        start, last = request.range or (0, None)
        return from_streamer(request) and last is not None and last - start >= size

    return chosen


def _setting(**fields: object) -> Fault:
    return lambda exchange: vars(exchange).update(fields)


def answer(status: int, body: bytes = b"", headers: Mapping[str, str] | None = None) -> Fault:
    """Answer this without asking the store, as a proxy or another kind of server would."""
    return _setting(answer=(status, dict(headers or {}), body))


def error(
    status: int = 503,
    code: str = "SlowDown",
    message: str = "Injected by the relay.",
    *,
    headers: Mapping[str, str] | None = None,
    **elements: str,
) -> Fault:
    """Answer an S3 error. `elements` become further XML elements, such as Region="eu-west-1"."""
    fields = {"Code": code, "Message": message, **elements}
    xml = "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())
    body = f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{xml}</Error>'.encode()
    return answer(status, body, {"Content-Type": "application/xml", **(headers or {})})


def reset(after: int | None = None) -> Fault:
    """Reset the TCP connection: before any answer, or `after` that many bytes of the body."""
    return _setting(reset=True) if after is None else _setting(good_bytes=after, then="reset")


def cut(after: int = 0) -> Fault:
    """Close the connection in good order `after` that many bytes of the body. Shorter bodies pass."""
    return _setting(good_bytes=after, then="cut")


def stall(after: int = 0) -> Fault:
    """Send the headers and `after` bytes of the body, then nothing until the client gives up."""
    return _setting(good_bytes=after, then="stall")


def trickle(bytes_per_second: float = 500, *, after: int = 0) -> Fault:
    """Send `after` bytes of the body at once, and the rest at this rate."""
    return _setting(good_bytes=after, then="trickle", trickle_rate=bytes_per_second)


def response_headers(headers: Mapping[str, str | None]) -> Fault:
    """Set these headers on the answer. None removes one."""
    return lambda exchange: exchange.response_headers.update(headers)


def response_body(edit: Callable[[bytes], bytes]) -> Fault:
    """Send edit(body) in place of the body."""
    return _setting(edit_body=edit)


def call(callback: Callable[[], object]) -> Fault:
    """Run `callback` before the request goes on. It may block; that holds up this request only."""

    def fault(_: Exchange) -> None:
        callback()

    return fault


def first(callback: Callable[[], object]) -> Fault:
    """Run `callback` once. Every chosen request waits for its end, so none can overtake it."""
    lock, once = threading.Lock(), functools.cache(callback)

    def fault(_: Exchange) -> None:
        with lock:
            once()

    return fault


def rewrite(store: Store, edit: Callable[[Exchange], object]) -> Fault:
    """Let `edit` change the exchange's `target` and `headers`, then sign it again as the store's root."""
    keys = Credentials(store.credentials.access_key, store.credentials.secret_key)

    def fault(exchange: Exchange) -> None:
        edit(exchange)
        for name in ("Authorization", "X-Amz-Security-Token", "X-Amz-Date", "X-Amz-Content-SHA256"):
            del exchange.headers[name]
        url = f"http://{exchange.headers['Host']}{exchange.target}"
        request = AWSRequest(exchange.request.method, url, dict(exchange.headers), exchange.request.body)
        S3SigV4Auth(keys, "s3", store.region).add_auth(request)
        exchange.headers = request.headers

    return fault


def ignore_header(store: Store, name: str) -> Fault:
    """Be a store that does not know the request header `name`, such as If-Match."""

    def drop(exchange: Exchange) -> None:
        del exchange.headers[name]

    return rewrite(store, drop)


def ignore_range(store: Store) -> Fault:
    """Be a store that answers a ranged read with 200 and the whole object."""
    return ignore_header(store, "Range")
