"""A model of the network between a client and its store."""

import threading
import time

# Sleeps overshoot. This much lost time may be made up for, so that the long-run rate is exact.
CATCH_UP_SECONDS = 0.01


class Link:
    """A cap on response bodies, shared by all connections, and a round-trip time in seconds.

    Each request costs one round trip, each new connection one more, and a TLS handshake another.
    """

    def __init__(self, bytes_per_second: float | None = None, latency: float = 0) -> None:
        self.bytes_per_second = bytes_per_second
        self.latency = latency
        # Small pieces keep each of a few hundred connections moving, as on a real link.
        self.piece_size = int(min(64 << 10, bytes_per_second / 50 + 1)) if bytes_per_second else 1 << 20
        self._lock = threading.Lock()
        self._free_at = 0.0

    def round_trip(self) -> None:
        if self.latency:
            time.sleep(self.latency)

    def carry(self, size: int) -> None:
        """Wait until `size` bytes would have arrived."""
        if not self.bytes_per_second:
            return
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - CATCH_UP_SECONDS) + size / self.bytes_per_second
            wait = self._free_at - now
        if wait > 0:
            time.sleep(wait)
