"""Watches the store during a stream: that the shards stay the manifest's, and that their bytes keep coming.

The streamer tells neither. It cannot pin a version, and reports only whole ranges, so traffic is judged by
what the kernel sees.
"""

import contextlib
import ctypes
import os
import socket
import time
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Probe, Store, source_changed
from modelstage.stores.retry import RetryBudget, stall_window
from modelstage.system.sizes import format_size
from modelstage.system.tasks import BackgroundLoop, gather_or_cancel

_NETWORK_THREAD = b"AwsEventLoop"  # How the AWS SDK names the threads that read its connections.
_LIVE_RATE = 4096  # Bytes a second on one connection. Twice the rate at which the streamer drops it.
_BYTES_RECEIVED = 16  # The place of tcpi_bytes_received in Linux's struct tcp_info, in 64-bit words.
_LOOK_SECONDS = 0.5  # A look reads a file for each of what may be hundreds of threads.
_libc = ctypes.CDLL(None)
MIN_RATE = 1e6
"""Bytes a second. Where traffic cannot be seen, a wait may last the timeout plus its bytes at this rate."""
_SLOW_TRAFFIC, _NO_TRAFFIC = 1e5, 1e4  # Bytes a second. Between them, the deadline of MIN_RATE holds.
_SURE_RETRIES = 2  # On a slow link, one attempt alone can outlast the timeout.


class VersionCheck:
    """Asks the store for as long as one stream lasts, on the loop that keeps its client."""

    def __init__(self, store: Store, loop: BackgroundLoop, shards: list[StoredObject]) -> None:
        self._store = store
        self._shards = shards
        self._modified: dict[StoredObject, str] = {}
        self._loop = loop

    def begin(self) -> float:
        """Check every shard before the first byte. Returns the store's latency."""
        latency = self.confirm()
        return min(latency, self.ask(self._shards[:1]).result())  # Again, alone and on a warm connection.

    def confirm(self) -> float:
        return self.ask(self._shards).result()

    def look_for_changes(self) -> None:
        """Ask once about each shard, and raise only a failure that would not pass."""
        self._loop.submit(gather_or_cancel(map(self._look_at, self._shards))).result()

    def ask(self, shards: list[StoredObject], *, once: bool = False) -> Future[float]:
        """Without waiting. The result is the quickest answer's seconds."""
        return self._loop.submit(self._ask(shards, once))

    async def _look_at(self, stored: StoredObject) -> None:
        try:
            await self._ask([stored], once=True)
        except ModelstageError as error:
            if not error.reason.transient:
                raise

    async def _ask(self, shards: list[StoredObject], once: bool) -> float:
        probes = await gather_or_cancel(self._store.probe(stored, once=once) for stored in shards)
        for stored, probe in zip(shards, probes, strict=True):
            # The ETag would not show a shard that was replaced and then put back.
            if self._modified.setdefault(stored, probe.modified) != probe.modified or _is_later(
                probe, stored
            ):
                problem = f"{self._store.describe(stored.key)} was written during the load"
                raise source_changed(
                    f"{problem}, or its attributes were changed.", self._store.uri(stored.key)
                )
        return min(probe.seconds for probe in probes)


def _is_later(probe: Probe, stored: StoredObject) -> bool:
    """A manifest has a shard's time only where its ETag may stay the same. A read gives whole seconds."""
    if not stored.modified or probe.modified == "None":
        return False
    return datetime.fromisoformat(probe.modified).timestamp() > stored.modified + 1


@dataclass
class _Connection:
    """Its count of bytes when it was first seen, when it was last alive, and now."""

    first: int
    alive: int
    latest: int
    alive_at: float


class Traffic:
    """Counts from the moment that it is made. A connection hangs if it is quiet for `quiet` seconds."""

    def __init__(self, quiet: float) -> None:
        self._quiet = quiet
        self._read = _bytes_read_by_thread()
        now = time.monotonic()
        self._open = {name: _Connection(n, n, n, now) for name, n in _bytes_by_connection().items()}
        self._most_in_use = self._hung = self._lost = 0

    @property
    def measurable(self) -> bool:
        """Some sandboxes keep no such counts."""
        return any(self._read.values())

    def received(self) -> int:
        return sum(count - self._read.get(thread, 0) for thread, count in _bytes_read_by_thread().items())

    def sample(self) -> None:
        """Call often: a connection is noticed only if it is open during a call."""
        now, counts = time.monotonic(), _bytes_by_connection()
        for name in self._open.keys() - counts.keys():
            closed = self._open.pop(name)
            if closed.latest > closed.first and now - closed.alive_at > self._quiet:
                self._hung += 1
                self._lost += closed.latest - closed.first
        for name, count in counts.items():
            connection = self._open.setdefault(name, _Connection(0, 0, 0, now))
            connection.latest = count
            if count - connection.alive >= _LIVE_RATE * self._quiet:
                connection.alive, connection.alive_at = count, now
        self._most_in_use = max(self._most_in_use, sum(c.latest > c.first for c in self._open.values()))

    def only_starts_over(self) -> bool:
        """A read that hangs midway is made again on a new connection, and brings the same bytes once more.

        A connection that is closed when idle looks the same, but that happens to each only once.
        """
        return self._hung > 2 * self._most_in_use and self._lost > self.received() / 2


class Arrivals:
    """Tells how many bytes the streamer has received since the last call. It looks only now and then."""

    def __init__(self) -> None:
        self._read, self._looked_at = _bytes_read_by_thread(), time.monotonic()

    def __call__(self) -> int:
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return 0
        before, self._read, self._looked_at = self._read, _bytes_read_by_thread(), time.monotonic()
        return sum(max(0, count - before.get(thread, 0)) for thread, count in self._read.items())


def _bytes_read_by_thread() -> dict[str, int]:
    counts = {}
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # It may have ended.
                if (thread / "comm").read_bytes().startswith(_NETWORK_THREAD):
                    fields = dict(line.split(":") for line in (thread / "io").read_text().splitlines())
                    counts[thread.name] = int(fields.get("rchar", 0))
    return counts


def _bytes_by_connection() -> dict[str, int]:
    """Asked through libc, since a socket object would take over a descriptor that is not ours."""
    counts = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            info = (ctypes.c_uint64 * (_BYTES_RECEIVED + 1))()
            size = ctypes.c_uint32(ctypes.sizeof(info))
            if not _libc.getsockopt(
                int(descriptor), socket.SOL_TCP, socket.TCP_INFO, info, ctypes.byref(size)
            ):
                with contextlib.suppress(OSError):  # It may have been closed.
                    counts[os.readlink(f"/proc/self/fd/{descriptor}")] = info[_BYTES_RECEIVED]
    return counts


class StallDetector:
    """Watches one wait for bytes at a time, over as many attempts as it takes.

    `outstanding` is the most that the streamer asks for ahead.
    """

    def __init__(self, store: Store, versions: VersionCheck, timeout: float, outstanding: int) -> None:
        self._store = store
        self._versions = versions
        self._timeout = timeout
        self._window = stall_window(timeout)
        self._outstanding = outstanding
        self._outage = RetryBudget(timeout, store.progress)  # Since the store last answered.
        self._attempts = RetryBudget(timeout, store.progress)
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
