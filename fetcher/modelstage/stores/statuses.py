"""What an HTTP status means when it comes without a store's own code, as from a proxy, a CDN or the Hub."""

import email.utils
import re
import time
from collections.abc import Mapping

from modelstage.errors import Reason

FULL = "The store is full, or a quota is used up: free some space, or raise the quota."
_LASTING = {
    (301, 302, 303, 307, 308): "It redirects: name the API's final address, not a web console or a login.",
    (304, 412, 416): "A cache or proxy mishandles conditional or ranged requests: bypass it.",
    (402, 509): "The account is unpaid or over its allowance: check its billing and its limit on traffic.",
    (405,): "The endpoint or a proxy forbids this method: allow it, or use the API's own address.",
    (407,): "The proxy wants a login: put it in HTTPS_PROXY or HTTP_PROXY, or put the host in NO_PROXY.",
    (409,): "The request conflicts with the bucket's state: check whether it is being changed or deleted.",
    (411,): "A proxy drops Content-Length: have it pass the header on, or bypass it.",
    (413,): "A proxy limits the size of a request: raise that limit (client_max_body_size in nginx).",
    (414, 431, 494): "A proxy limits the size of the URL or the headers, such as a token: raise that limit.",
    (421,): "The server does not serve this host name: check the endpoint, and the proxy's routes and SNI.",
    (426, 505): "The server refuses this protocol: let it take HTTP/1.1, and try https://.",
    (451,): "It is blocked for legal reasons, or in this country: ask the provider, or use another copy.",
    (501, 510): "The store or a proxy does not implement this request: use a gateway that does.",
    (506, 508): "A proxy is misconfigured, and sends the request in a loop: correct its routes.",
    (507,): FULL,
    (511,): "The network wants a login, as a captive portal does: log in, or use another network.",
    (525, 526): "The CDN cannot set up TLS with the store behind it: check that store's certificate.",
}
_PASSING = {
    (408, 499): "The request was too slow for the store or a proxy: check the network and their timeouts",
    (423,): "The object is locked: wait for whatever is writing it",
    (425, 429, 529): "Requests are being throttled: check the rate limits",
    (502, 520, 521, 523, 527, 530): "A gateway cannot reach the store behind it: check that the store is up",
    (504, 522, 524): "A gateway gave up waiting for the store: check the store's load and that timeout",
}


def explain_status(status: int) -> tuple[Reason, str] | None:
    """The reason and the remedy. None for a status whose meaning depends on what was asked."""
    if remedy := next((text for statuses, text in _LASTING.items() if status in statuses), None):
        return Reason.STORE_REFUSED, remedy
    other = "The store is failing or overloaded: check its health and its log" if status >= 500 else None
    if remedy := next((text for statuses, text in _PASSING.items() if status in statuses), other):
        return Reason.STORE_UNAVAILABLE, f"{remedy}, or raise --timeout."
    return None


def clock_ahead(headers: Mapping[str, str], name: str = "date") -> float:
    """By how many seconds the date in a header is ahead of this node's clock. 0 if there is none."""
    try:
        return email.utils.parsedate_to_datetime(headers[name]).timestamp() - time.time()
    except (KeyError, ValueError):
        return 0


def stated_wait(headers: Mapping[str, str]) -> int:
    """The seconds that an answer asks for, in the Hub's RateLimit or in Retry-After. 0 if it does not."""
    stated = re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("ratelimit", ""))
    if stated := stated or re.fullmatch(r"(\d{1,9})(\.\d*)?", headers.get("retry-after", "")):
        return int(stated[1])
    until = clock_ahead(headers, "retry-after")
    return max(0, round(until - clock_ahead(headers))) if until else 0
