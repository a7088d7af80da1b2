"""Decides when a stream that has stopped is given up, and has the store say why."""

import time
from concurrent.futures import Future

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.stores.retry import RetryBudget, note_retry, stall_window
from modelstage.system.sizes import format_size
from modelstage_vllm.streaming.versions import VersionCheck

MIN_RATE = 1e6
"""Bytes a second. A healthy link is allowed the timeout plus the outstanding bytes at this rate."""


class StallDetector:
    """All its times are seconds since the wait for the next tensor began."""

    def __init__(self, store: Store, versions: VersionCheck, timeout: float, progress: Progress) -> None:
        self._store = store
        self._versions = versions
        self._timeout = timeout
        self._progress = progress
        self._budget = RetryBudget(timeout, progress)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call when the wait for a tensor begins: time spent in the consumer is no stall."""
        self._budget.renew()
        self._probe_at = stall_window(self._timeout)
        self._probe: Future[float] | None = None
        self._bad_since: float | None = None

    def watch(self, stored: StoredObject, outstanding: int) -> None:
        """Call often while a read blocks. Raises once the store shows that waiting is useless."""
        waited = self._budget.waited
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            try:
                probe.result()
                self._bad_since = None
            except ModelstageError as error:
                self._retry_or_raise(error, waited)
        if self._probe is None and waited >= self._probe_at:
            self._probe_at = waited + stall_window(self._timeout)
            self._probe = self._versions.ask([stored], once=True)
        if waited > self._timeout + outstanding / MIN_RATE:
            raise ModelstageError(
                Reason.STORE_STALLED,
                f"No tensor came from {self._store.describe(stored.key)} for {waited:.0f} s, with "
                f"{format_size(outstanding)} outstanding, although small reads work.",
                "Check the link and any proxy, or raise --timeout.",
                uri=self._store.uri(stored.key),
            )

    def recover(self, stored: StoredObject, message: str, *, final: bool) -> None:
        """After a failed attempt: return when another is worth making, or raise the cause."""
        while True:
            try:
                self._versions.confirm(once=True)
            except ModelstageError as error:
                if final:
                    raise
                time.sleep(self._budget.pause_after(error))
            else:
                break
        where = self._store.describe(stored.key)
        unexplained = ModelstageError(
            Reason.STREAM_FAILED,
            f"The streamer failed on {where} ({message}), although small reads work.",
            "Check proxies and rate limits on large reads. RUNAI_STREAMER_LOG_TO_STDERR=1 shows its own log.",
            uri=self._store.uri(stored.key),
        )
        if final:
            raise unexplained
        time.sleep(self._budget.pause_after(unexplained))

    def _retry_or_raise(self, error: ModelstageError, waited: float) -> None:
        if self._bad_since is None:
            # If the first look already finds it bad, it has been since the last tensor.
            self._bad_since = max(0.0, waited - 2 * stall_window(self._timeout))
        if error.reason.transient and waited - self._bad_since < self._timeout:
            note_retry(error, self._progress)
        else:
            self._budget.pause_after(error)  # It raises: the error is final, or the timeout has passed.
