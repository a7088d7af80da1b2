"""The one retry policy: which failures pass, and how to wait for that until the timeout has gone by."""

import asyncio
import contextlib
import email.utils
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.location import Location
from modelstage.system.tasks import in_thread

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
T = TypeVar("T")
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 3.0
_TIMEOUTS_IN_A_WAIT = 5  # Ten minutes by default. The Hub's rate limits have windows of five.
_LOG_INTERVAL = 5.0  # Hundreds of reads fail together in an outage.
_last_logged: dict[tuple[Reason, bool], float] = {}


def explain_status(status: int) -> tuple[Reason, str] | None:
    """The reason and the remedy, where no store's own code came with it. None if that depends on the call."""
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


class RetryBudget:
    """How much longer one piece of work may go on failing."""

    def __init__(self, timeout: float, progress: Progress) -> None:
        self._timeout = timeout
        self._progress = progress
        self.renew()

    def renew(self) -> None:
        """There was progress: start over."""
        self._since = time.monotonic()
        self._pause = _FIRST_PAUSE
        self._excused = 0  # The first wait that the store asked for, which does not count as failing.

    @property
    def waited(self) -> float:
        return time.monotonic() - self._since

    async def run(self, attempt: Callable[[], Awaitable[T]], once: bool = False) -> T:
        while True:
            try:
                return await attempt()
            except ModelstageError as error:
                if once:
                    raise
                await asyncio.sleep(self.pause_after(error))

    def pause_after(self, error: ModelstageError) -> float:
        """Seconds to wait before the next attempt. Raises the error if there is to be none."""
        if not error.reason.transient:
            raise error
        if asked := error.facts.get("retry_after", 0):
            error = error.replace(f"{error.problem} It asks for a wait of {asked} s.")
        left = self._timeout + self._excused - self.waited
        if left <= 0 or asked > _TIMEOUTS_IN_A_WAIT * self._timeout:
            raise error.replace(f"{error.problem} Gave up after {self.waited:.0f} s.") from None
        note_retry(error, self._progress)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._excused = self._excused or asked
        return asked + min(left, random.uniform(self._pause / 2, self._pause))


class RequestDeadline:
    """Ends each attempt at one request when it falls silent."""

    def __init__(self, timeout: float, budget: RetryBudget, extra: float) -> None:
        self._timeout = timeout
        self._budget = budget
        self._window = self._first_wait = stall_window(timeout) + extra

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        left = max(self._window, self._timeout - self._budget.waited)
        try:
            async with asyncio.timeout(min(self._first_wait, left)) as self._limit:
                yield
        except TimeoutError:
            # A store that needs long to begin an answer would never finish one in equal windows.
            self._first_wait *= 2
            raise

    def answered(self) -> None:
        self._limit.reschedule(asyncio.get_running_loop().time() + self._window)

    def sending(self, seconds: float) -> None:
        """The request has been leaving for so long. As much again of it may still lie in buffers."""
        self._limit.reschedule(asyncio.get_running_loop().time() + self._first_wait + seconds)

    def progressed(self) -> None:
        self._budget.renew()
        self.answered()


async def call_with_deadline(function: Callable[[], T], folder: Location, timeout: float) -> T:
    """Make a blocking call on a folder, which hangs for good if it is on a network volume that has gone."""
    try:
        async with asyncio.timeout(timeout):
            return await in_thread(function)
    except TimeoutError:
        problem = f"Reading {folder} has hung for {timeout:.0f} s."
        remedy = "Check the volume's server and the node's log, or raise --timeout."
        raise ModelstageError(Reason.STORE_STALLED, problem, remedy, uri=str(folder)) from None


def note_retry(error: ModelstageError, progress: Progress) -> None:
    progress.retried(error)
    kind, now = (error.reason, "retry_after" in error.facts), time.monotonic()
    if kind not in _last_logged or now - _last_logged[kind] > _LOG_INTERVAL:
        _last_logged[kind] = now
        log.warning("retrying", reason=error.reason.slug, message=error.problem)


def silence_limit(seconds: float) -> float:
    """When a process or a disk counts as frozen. On a busy node, a sound one outlasts a short --timeout."""
    return max(seconds, 10.0)


def stall_window(timeout: float) -> float:
    """How long one request may be silent before it is made again."""
    return min(10.0, max(1.0, timeout / 4))
