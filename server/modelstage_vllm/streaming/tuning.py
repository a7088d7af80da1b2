"""Sizes the stream from cores, memory, open files and latency. The streamer's defaults look at none."""

import dataclasses
import math
import os
import resource
import sys
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason, file_limit_too_low
from modelstage.system.environment import variable
from modelstage.system.resources import free_descriptors, memory_headroom, usable_cores
from modelstage.system.sizes import MIB, format_size

# The AWS SDK and each of its clients open a file for each processor of the machine, whatever the cgroup has.
_CLIENT_FILES = 20  # Beyond those, and beyond its connections.
_LEAST_CLIENT_FILES = 64  # The streamer refuses to start with fewer for each.
_SPARE_FILES = 80  # For our own client, and for the rest of the process.
RING = "RUNAI_STREAMER_MEMORY_LIMIT"
CLIENTS = "RUNAI_STREAMER_OBJ_CONCURRENCY"
REQUEST = "RUNAI_STREAMER_CHUNK_BYTESIZE"
_LEGACY_CLIENTS = "RUNAI_STREAMER_CONCURRENCY"  # What the stock loader's `concurrency` sets.

_PART = 8 * MIB  # The streamer's request size.
# A store that answers this soon is limited by its work for each request, and not by the wait.
_NEAR_SECONDS = 0.01
_NEAR_PART = 16 * MIB
_RATE_PER_CORE = 600e6  # What one core can receive and copy, in bytes a second.
_NODE_RATE = 12.5e9  # 100 Gbit/s.
_RATE_PER_CLIENT = 600e6
# One connection sends a part in 0.1 s on S3, and in half that from a store near enough to answer at once.
_NEAR_SEND_SECONDS, _FAR_SEND_SECONDS, _SEND_PER_LATENCY = 0.05, 0.1, 2.5
_SHRINK, _SMALLEST_SCALE = 0.8, 1e-3  # The steps by which all is scaled down until it fits in memory.
_MAX_CLIENTS = 32
_CLIENT_MEMORY = 16 * MIB
_MIN_RING = 256 * MIB
_SPAN = 4 * MIB  # A larger one saves nothing more.


@dataclass(frozen=True, kw_only=True)
class Host:
    """The ranks of this node share its cores and memory."""

    cores: int
    memory: int
    ranks: int
    processors: int = 1
    """All that the machine has."""
    descriptors: int = sys.maxsize
    """How many more files this process can open."""
    file_ceiling: int = sys.maxsize
    """The hard limit, up to which the streamer raises the limit for its clients."""

    @classmethod
    def here(cls, ranks: int) -> "Host":
        return cls(
            cores=usable_cores(),
            memory=memory_headroom(),
            ranks=ranks,
            processors=os.cpu_count() or 1,
            descriptors=free_descriptors(),
            file_ceiling=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        )


def _fit_descriptors(host: Host, count: int, parts: int, *, keep_count: bool) -> tuple[int, int]:
    """Clients, and requests at once for each. Clients go first, since the link needs the requests."""
    room, idle = host.descriptors - host.processors - _SPARE_FILES, host.processors + _CLIENT_FILES
    requests = count * parts
    while count > 1 and not keep_count and count * max(_LEAST_CLIENT_FILES, idle + parts) > room:
        count -= 1
        parts = math.ceil(requests / count)
    least = max(host.processors + count * (idle + 1), count * _LEAST_CLIENT_FILES)
    if least > host.file_ceiling:
        raise file_limit_too_low(f"The streamer needs {least} open files for a concurrency of {count}.")
    return count, parts if keep_count else max(1, min(parts, room // count - idle))


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """One rank's settings for the streamer. The ring is its read buffer."""

    ring: int
    clients: int
    in_flight_mib: int
    """For each client."""
    request_bytes: int = _PART

    @property
    def in_flight_bytes(self) -> int:
        return self.clients * self.in_flight_mib * MIB

    def environment(self, in_flight_variable: str | None) -> dict[str, str]:
        values = {RING: self.ring}
        if in_flight_variable:
            values |= {
                CLIENTS: self.clients,
                in_flight_variable: self.in_flight_mib,
                REQUEST: self.request_bytes,
            }
        return {name: str(value) for name, value in values.items()}

    def ring_bytes(self, largest: int, total: int) -> int:
        """The streamer takes -1 for everything and 0 for one tensor at a time."""
        return total if self.ring < 0 else min(total, max(self.ring, largest))

    def peak_memory(self, largest: int, total: int) -> int:
        """The ring, the slot that the consumer still holds, and the clients' buffers."""
        ring = self.ring_bytes(largest, total)
        buffers = min(total, self.in_flight_bytes) + self.clients * _CLIENT_MEMORY
        return min(total, ring + largest) + buffers


def tune(host: Host, in_flight_variable: str | None, *, latency: float, largest: int, total: int) -> Tuning:
    """Our choice for one rank, under whatever the user has set. Refuses a limit that cannot work.

    `in_flight_variable` is the store's. Without one there are no clients, and only the ring is sized.
    """
    rate = min(host.cores * _RATE_PER_CORE, _NODE_RATE) / host.ranks
    request_seconds = latency + min(_FAR_SEND_SECONDS, _NEAR_SEND_SECONDS + _SEND_PER_LATENCY * latency)
    ring, clients = _set_by_user(RING, -1), _set_by_user(CLIENTS) or _set_by_user(_LEGACY_CLIENTS)
    in_flight = _set_by_user(in_flight_variable) if in_flight_variable else None
    request = _set_by_user(REQUEST)
    check_ring(ring or 0, largest)

    share = host.memory // host.ranks
    scale = 1.0
    while True:
        near = latency < _NEAR_SECONDS and scale == 1 and not in_flight
        part = request or (_NEAR_PART if near else _PART)
        window = rate * request_seconds * scale * part / _PART  # Larger requests must not mean fewer at once.
        count = clients or max(
            2 if scale == 1 else 1, min(_MAX_CLIENTS, int(rate * scale / _RATE_PER_CLIENT))
        )
        parts = max(1, math.ceil(window / count / part))
        if in_flight_variable:
            count, parts = _fit_descriptors(host, count, parts, keep_count=bool(clients))
        # Slots hold whole tensors and are refilled only once drained, so the ring needs the window and more.
        wanted = int(max(_MIN_RING * scale, 2 * window + largest, (3 * scale) * largest, largest))
        tuning = Tuning(
            ring=wanted if ring is None else ring,
            clients=count if in_flight_variable else 0,
            in_flight_mib=in_flight or math.ceil(parts * part / MIB),
            request_bytes=part,
        )
        peak = tuning.peak_memory(largest, total)
        if peak <= share // 2 or scale < _SMALLEST_SCALE:  # vLLM needs the other half for its own copies.
            break
        scale *= _SHRINK
    if peak > share:
        raise ModelstageError(
            Reason.MEMORY_TOO_SMALL,
            f"Streaming needs {format_size(peak)} of host memory for each of {host.ranks} local ranks "
            f"(the largest tensor has {format_size(largest)}), but only {format_size(host.memory)} is free.",
            "Raise the container's memory limit, or lower memory_limit and concurrency if you set them.",
        )
    return tuning


def for_collective(tuning: Tuning, host: Host, ranks: int, *, largest: int, total: int) -> Tuning:
    """A collective of `ranks` local ranks takes the ring's size as the node's, and divides it among them.

    A streamer that cannot join takes all of it, without saying so beforehand. That must still fit.
    """
    if _set_by_user(RING, -1) is not None:
        return tuning
    spare = host.memory // host.ranks - tuning.peak_memory(largest, total)
    return dataclasses.replace(tuning, ring=min(tuning.ring * ranks, tuning.ring + spare))


def span_limit() -> int:
    """The most bytes of small tensors to read as one. The ranks of a collective must all get the same."""
    ring = _set_by_user(RING, -1)
    return _SPAN if ring is None or ring < 0 else min(_SPAN, ring)


def check_ring(ring: int, largest: int) -> None:
    if 0 < ring < largest:
        raise ModelstageError(
            Reason.MEMORY_TOO_SMALL,
            f"The memory limit is {ring} bytes, but the largest tensor has {largest}.",
            f"Raise memory_limit or {RING}, or leave it unset.",
        )


def _set_by_user(name: str, least: int = 1) -> int | None:
    text = variable(name)
    try:
        if text is None or int(text) >= least:
            return None if text is None else int(text)
    except ValueError:
        pass
    raise ModelstageError(
        Reason.BAD_SETTING, f"{name} is {text!r}.", f"Set it to a whole number from {least} up."
    )
