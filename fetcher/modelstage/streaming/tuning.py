"""Sizes the window and the streamer from cores, memory, threads and open files. Its defaults look at none."""

import math
import os
import resource
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from modelstage.errors import ModelstageError, Reason, file_limit_too_low
from modelstage.pieces.layout import LARGEST_PIECE
from modelstage.stores.location import Connection
from modelstage.system.environment import clean
from modelstage.system.resources import free_threads, memory_headroom, usable_cores
from modelstage.system.sizes import GIB, MIB, format_size

WINDOW = "RUNAI_STREAMER_MEMORY_LIMIT"
CLIENTS = "RUNAI_STREAMER_OBJ_CONCURRENCY"
STOCK_CLIENTS = "RUNAI_STREAMER_CONCURRENCY"
"""What the stock loader's `concurrency` sets."""
_REQUEST = "RUNAI_STREAMER_CHUNK_BYTESIZE"

# A store that answers this soon is limited by its work for each request, and not by the wait.
_NEAR_SECONDS = 0.01
_NEAR_REQUEST, _FAR_REQUEST = 16 * MIB, 8 * MIB
_IN_FLIGHT_PER_CORE = 64 * MIB  # What a core can take during one request to S3.
# With one rank, all must fit beside vLLM in a pod of 8 GiB. The most is enough for 100 Gbit/s from S3.
_IN_FLIGHT_PER_RANK, _MOST_IN_FLIGHT = 768 * MIB, 2 * GIB
_WINDOW_PER_IN_FLIGHT = 1.5
_OWN_MEMORY = 96 * MIB  # Of the reader's and the streamer's processes.
_USUAL_GBPS, _CONNECTION_GBPS = 10, 0.4  # A client opens a connection for each 0.4 Gbit/s that it aims at.
_MOST_CLIENTS = 8
_MOST_THREADS = 512
_MOST_HASHING_THREADS = 16
# The AWS SDK and each of its clients take threads and files by the machine's size, whatever the cgroup has.
_CLIENT_THREADS, _CLIENT_FILES = 8, 20  # Beyond those.
_LEAST_CLIENT_FILES = 64  # The streamer refuses to start with fewer for each.
_SPARE_THREADS, _SPARE_FILES = 8, 16


@dataclass(frozen=True, kw_only=True)
class Host:
    """What the reader may use."""

    cores: int
    memory: int
    processors: int = 1
    """All that the machine has."""
    threads: int = sys.maxsize
    files: int = sys.maxsize
    """For one process. The streamer's raises its limit to this."""

    @classmethod
    def here(cls) -> Self:
        return cls(
            cores=usable_cores(),
            memory=memory_headroom(),
            processors=os.cpu_count() or 1,
            threads=free_threads(),
            files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        )


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """For one reader, however many ranks it has."""

    window: int
    clients: int
    in_flight: int
    """Bytes, of all clients together."""
    hashing_threads: int
    request: int | None = None
    gbps: int | None = None
    """These two only if the user has set them."""

    @property
    def memory(self) -> int:
        """Beside the tensors that ranks hold. The streamer has buffers of its own for what is in flight."""
        return self.window + self.in_flight + _OWN_MEMORY

    def variables(self, connection: Connection | None, latency: float) -> dict[str, str]:
        """For the streamer. For a folder it has no clients."""
        if not connection:
            return {}
        connections = self.in_flight / self.clients / _FAR_REQUEST
        values = {
            CLIENTS: self.clients,
            connection.in_flight_variable: math.ceil(self.in_flight / self.clients / MIB),
            connection.rate_variable: self.gbps
            or max(_USUAL_GBPS, math.ceil(connections * _CONNECTION_GBPS)),
            _REQUEST: self.request or (_NEAR_REQUEST if latency < _NEAR_SECONDS else _FAR_REQUEST),
        }
        return {name: str(value) for name, value in values.items()}


def tune(
    host: Host,
    variables: Mapping[str, str],
    connection: Connection | None,
    *,
    ranks: int,
    total: int,
    most: int | None = None,
) -> Tuning:
    """Our choice, under whatever the user has set in `variables`. Refuses a limit that cannot work.

    `total` is the model's size, and `most` limits our choice of window.
    """
    window = _set_by_user(variables, WINDOW, least=-1)
    in_flight = min(max(2, host.cores) * _IN_FLIGHT_PER_CORE, ranks * _IN_FLIGHT_PER_RANK, _MOST_IN_FLIGHT)
    affordable = (host.memory // 2 - _OWN_MEMORY) / (1 + _WINDOW_PER_IN_FLIGHT)  # vLLM needs the other half.
    in_flight = max(LARGEST_PIECE, min(in_flight, int(affordable)))
    hashing_threads = max(1, min(max(2, host.cores), _MOST_HASHING_THREADS, host.threads // 16))
    clients = _set_by_user(variables, CLIENTS) or _set_by_user(variables, STOCK_CLIENTS)
    if connection:
        clients, requests = _fit_clients(host, clients, host.threads - hashing_threads - _SPARE_THREADS)
        for_each = _set_by_user(variables, connection.in_flight_variable)
        in_flight = clients * for_each * MIB if for_each else min(in_flight, requests * _FAR_REQUEST)
    if window is None:
        window = min(int(in_flight * _WINDOW_PER_IN_FLIGHT), most or total)
    window = total if window < 0 else min(window, total)
    tuning = Tuning(
        window=window,
        clients=clients or 0,
        in_flight=min(in_flight, max(window, LARGEST_PIECE)),
        hashing_threads=hashing_threads,
        request=_set_by_user(variables, _REQUEST),
        gbps=_set_by_user(variables, connection.rate_variable) if connection else None,
    )
    check_memory(tuning.memory - _OWN_MEMORY, host.memory)
    return tuning


def check_memory(needed: int, free: int) -> None:
    if needed > free:
        raise ModelstageError(
            Reason.MEMORY_TOO_SMALL,
            f"Streaming needs {format_size(needed)} of host memory, but only {format_size(free)} is free.",
            "Raise the container's memory limit, or lower memory_limit and concurrency if you set them.",
        )


def _fit_clients(host: Host, chosen: int | None, threads: int) -> tuple[int, int]:
    """How many clients, and the most requests at once that their files allow."""
    shared_threads, shared_files = host.processors // 2, host.processors + _SPARE_FILES
    each_threads = host.processors // 2 + _CLIENT_THREADS
    each_files = host.processors + _CLIENT_FILES
    by_threads = (min(threads // 2, _MOST_THREADS) - shared_threads) // each_threads  # vLLM starts more too.
    by_files = (host.files // 2 - shared_files) // max(each_files, _LEAST_CLIENT_FILES)  # Half for requests.
    clients = chosen or max(1, min(max(2, host.cores), _MOST_CLIENTS, by_threads, by_files))
    if (needed := shared_threads + clients * each_threads) > threads:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The streamer needs {needed} threads for a concurrency of {clients}, but may start {threads}.",
            "Raise the container's limit on processes (--pids-limit, or the kubelet's podPidsLimit).",
        )
    idle = shared_files + clients * each_files
    if (needed := max(idle + clients, clients * _LEAST_CLIENT_FILES)) > host.files:
        raise file_limit_too_low(f"The streamer needs {needed} open files for a concurrency of {clients}.")
    return clients, host.files - idle


def _set_by_user(variables: Mapping[str, str], name: str, least: int = 1) -> int | None:
    text = clean(variables.get(name))
    try:
        if text is None or int(text) >= least:
            return None if text is None else int(text)
    except ValueError:
        pass
    raise ModelstageError(
        Reason.BAD_SETTING, f"{name} is {text!r}.", f"Set it to a whole number from {least} up."
    )
