"""Asks the store what the streamer will not tell: whether the shards are unchanged, and why it failed."""

import time
from concurrent.futures import Future

from modelstage.errors import ModelstageError, Reason
from modelstage.manifest import Manifest
from modelstage.model.listing import StoredObject
from modelstage.status.progress import Progress
from modelstage.stores.retry import RetryBudget, note_retry, stall_window
from modelstage.stores.s3.credentials import Credentials
from modelstage.stores.s3.diagnosis import SOURCE_CHANGED_REMEDY
from modelstage.stores.s3.store import Store
from modelstage.system.sizes import format_size
from modelstage.system.tasks import gather_or_cancel, in_background, run_blocking

MIN_RATE = 1e6
"""Bytes a second. A healthy link is allowed the timeout plus the outstanding bytes at this rate."""


class Witness:
    def __init__(
        self, manifest: Manifest, shards: list[StoredObject], timeout: float, progress: Progress
    ) -> None:
        self.credentials: Credentials | None = None
        self.latency = 0.0
        self._manifest = manifest
        self._shards = shards
        self._timeout = timeout
        self._progress = progress
        self._modified: dict[StoredObject, str] = {}
        self._budget = RetryBudget(timeout, progress)
        self._probe: Future[None] | None = None
        self._probe_at = 0.0
        self._bad_since: float | None = None

    def confirm(self) -> None:
        """Check every shard against the manifest, before the first byte and after the last."""
        self._ask(self._shards, once=False)

    def expect_more(self) -> None:
        """Call when the wait for a tensor begins: time spent in the consumer is no stall."""
        self._budget.renew()
        self._probe_at, self._probe, self._bad_since = stall_window(self._timeout), None, None

    def watch(self, stored: StoredObject, outstanding: int) -> None:
        """Call often while a read blocks. Raises once the store shows that waiting is useless."""
        waited = self._budget.waited
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            try:
                probe.result()
                self._bad_since = None
            except ModelstageError as error:
                self._bear(error, waited)
        if self._probe is None and waited >= self._probe_at:
            self._probe_at = waited + stall_window(self._timeout)
            self._probe = in_background(lambda: self._ask([stored], once=True))
        if waited > self._timeout + outstanding / MIN_RATE:
            raise ModelstageError(
                Reason.STORE_STALLED,
                f"No tensor came from {self._where(stored)} for {waited:.0f} s, with "
                f"{format_size(outstanding)} outstanding, although small reads work.",
                "Check the link and any proxy, or raise --timeout.",
            )

    def recover(self, stored: StoredObject, message: str, *, final: bool) -> None:
        """After a failed attempt: return when another is worth making, or raise the cause."""
        while True:
            try:
                self._ask(self._shards, once=True)
            except ModelstageError as error:
                if final:
                    raise
                time.sleep(self._budget.pause_after(error))
            else:
                break
        unexplained = ModelstageError(
            Reason.STREAM_FAILED,
            f"The streamer failed on {self._where(stored)} ({message}), although small reads work.",
            "Check proxies and rate limits on large reads. RUNAI_STREAMER_LOG_TO_STDERR=1 shows its own log.",
        )
        if final:
            raise unexplained
        time.sleep(self._budget.pause_after(unexplained))

    def _bear(self, error: ModelstageError, waited: float) -> None:
        if self._bad_since is None:
            # If the first look already finds it bad, it has been since the last tensor.
            self._bad_since = max(0.0, waited - 2 * stall_window(self._timeout))
        if error.reason.transient and waited - self._bad_since < self._timeout:
            note_retry(error, self._progress)
        else:
            self._budget.pause_after(error)  # It raises: the error is final, or the timeout has passed.

    def _ask(self, shards: list[StoredObject], *, once: bool) -> None:
        async def ask() -> list[tuple[str, float]]:
            async with Store(
                self._manifest.connection, self._manifest.bucket, self._timeout, self._progress
            ) as store:
                answers = await gather_or_cancel(store.probe(stored, once=once) for stored in shards)
                if not self.latency:  # Again, alone and on a warm connection.
                    again = await store.probe(shards[0], once=once)
                    self.latency = min(seconds for _, seconds in [*answers, again])
                self.credentials = store.credentials
                return answers

        for stored, (modified, _) in zip(shards, run_blocking(ask()), strict=True):
            # The ETag would not show a shard that was replaced and then put back.
            if self._modified.setdefault(stored, modified) != modified:
                raise ModelstageError(
                    Reason.SOURCE_CHANGED,
                    f"{self._where(stored)} was written during the load.",
                    SOURCE_CHANGED_REMEDY,
                )

    def _where(self, stored: StoredObject) -> str:
        return f"s3://{self._manifest.bucket}/{stored.key} at {self._manifest.connection.url}"
