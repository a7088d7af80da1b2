"""The one retry policy: transient failures, with jitter, until the timeout passes without progress."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.location import Location
from modelstage.system.tasks import in_thread

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 3.0
_TIMEOUTS_IN_A_WAIT = 5  # Ten minutes by default. The Hub's rate limits have windows of five.
_LOG_INTERVAL = 5.0  # Hundreds of reads fail together in an outage.
_last_logged: dict[tuple[Reason, bool], float] = {}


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


def stall_window(timeout: float) -> float:
    """How long one request may be silent before it is made again."""
    return min(10.0, max(1.0, timeout / 4))
