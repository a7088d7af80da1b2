"""Decides when a stream that has stopped is given up, and has the store say why."""

import time
from concurrent.futures import Future

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.stores.retry import RetryBudget, stall_window
from modelstage.system.sizes import format_size
from modelstage_vllm.streaming.traffic import Traffic
from modelstage_vllm.streaming.versions import VersionCheck

MIN_RATE = 1e6
"""Bytes a second. Where traffic cannot be seen, a wait may last the timeout plus its bytes at this rate."""
_SLOW_TRAFFIC, _NO_TRAFFIC = 1e5, 1e4  # Bytes a second. Between them, the deadline of MIN_RATE holds.
_SURE_RETRIES = 2  # On a slow link, one attempt alone can outlast the timeout.


class StallDetector:
    """Watches one wait for bytes at a time, over as many attempts as it takes.

    `outstanding` is the most that the streamer asks for ahead.
    """

    def __init__(
        self,
        store: Store,
        versions: VersionCheck,
        timeout: float,
        progress: Progress,
        *,
        outstanding: int,
    ) -> None:
        self._store = store
        self._versions = versions
        self._timeout = timeout
        self._window = stall_window(timeout)
        self._outstanding = outstanding
        self._outage = RetryBudget(timeout, progress)  # Since the store last answered.
        self._attempts = RetryBudget(timeout, progress)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call when a wait begins: time spent in the consumer is no stall."""
        self._outage.renew()
        self._failures = 0
        self._begin_attempt()

    def pause_clock(self) -> None:
        """Call while the wait is for another process. Failed attempts still count."""
        self._outage.renew()
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._began = time.monotonic()
        self._probe_at = self._began + self._window
        self._probe: Future[float] | None = None
        self._store_failure: ModelstageError | None = None
        self._traffic: Traffic | None = None
        self._judged_at, self._judged_bytes, self._probed_bytes = self._began, 0, 0
        self._had_outage = False

    def watch(self, stored: StoredObject, *, by_traffic: bool) -> None:
        """Call often while a read blocks. Raises once waiting is useless.

        `by_traffic` says that the wait is for this process's own connections, and for nothing else.
        """
        now = time.monotonic()
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            self._take_answer(probe)
        if self._probe is None and now >= self._probe_at:
            self._probe_at = now + self._window
            self._probe = self._versions.ask([stored], once=True)
        waited = now - self._began
        if waited < self._window:  # A stream that flows never pays for what follows.
            return
        if by_traffic and (self._traffic is None or not self._traffic.measurable):
            self._traffic = Traffic(quiet=self._window / 2)
            self._judged_at, self._judged_bytes, self._probed_bytes = now, 0, 0
        stalled = waited > self._timeout + self._outstanding / MIN_RATE
        if self._traffic and self._traffic.measurable:
            stalled = self._traffic_has_stopped(self._traffic, _SLOW_TRAFFIC if stalled else _NO_TRAFFIC)
        if stalled:
            raise self._store_failure or ModelstageError(
                Reason.STORE_STALLED,
                f"No tensor came from {self._store.describe(stored.key)} for {waited:.0f} s, with "
                f"{format_size(self._outstanding)} outstanding, although small reads work.",
                "Check the link and any proxy, or raise --timeout.",
                uri=self._store.uri(stored.key),
            )

    def recover(self, stored: StoredObject, message: str) -> None:
        """After a failed attempt: return when another is worth making, or raise the cause."""
        # One shard says how the store is. A store that throttles would never answer for all of them at once.
        while True:
            try:
                self._versions.ask([stored], once=True).result()
                break
            except ModelstageError as error:
                time.sleep(self._outage.pause_after(error))
        self._outage.renew()
        self._failures += 1
        if self._failures <= _SURE_RETRIES:
            self._attempts.renew()
        try:
            time.sleep(self._attempts.pause_after(self._unexplained(stored, message)))
        except ModelstageError:
            self._versions.look_for_changes()
            raise
        self._begin_attempt()

    def explain(self, stored: StoredObject, message: str) -> ModelstageError:
        """The cause of a failed attempt that cannot be made again."""
        try:
            self._versions.look_for_changes()
            self._versions.ask([stored], once=True).result()
        except ModelstageError as error:
            return error
        return self._unexplained(stored, message)

    def _take_answer(self, probe: Future[float]) -> None:
        if self._traffic:  # A store may throttle the probes and still serve the stream.
            before, self._probed_bytes = self._probed_bytes, self._traffic.received()
            if self._probed_bytes - before >= self._window * _SLOW_TRAFFIC:
                self._outage.renew()
        try:
            probe.result()
        except ModelstageError as error:
            self._store_failure = error
            self._outage.pause_after(error)  # It raises if the error is final, or the timeout has passed.
            return
        self._outage.renew()
        if self._store_failure and not self._had_outage:
            # The streamer needs a while to notice. Only once, or a store that flaps could hide a hang.
            self._had_outage, self._traffic = True, None
        self._store_failure = None

    def _traffic_has_stopped(self, traffic: Traffic, least_rate: float) -> bool:
        traffic.sample()
        seconds = time.monotonic() - self._judged_at
        if seconds < self._timeout + self._window:
            return False
        self._judged_at += seconds
        before, self._judged_bytes = self._judged_bytes, traffic.received()
        return self._judged_bytes - before < seconds * least_rate or traffic.only_starts_over()

    def _unexplained(self, stored: StoredObject, message: str) -> ModelstageError:
        return ModelstageError(
            Reason.STREAM_FAILED,
            f"The streamer failed on {self._store.describe(stored.key)} ({message}), "
            "although small reads work.",
            "Check proxies and rate limits on large reads. RUNAI_STREAMER_LOG_TO_STDERR=1 shows its own log.",
            uri=self._store.uri(stored.key),
        )
