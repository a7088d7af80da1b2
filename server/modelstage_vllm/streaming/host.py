"""What the machine has for a stream, and how many of the streamer's clients its open-file limit allows."""

import math
import os
import resource
import sys
from dataclasses import dataclass

from modelstage.errors import file_limit_too_low
from modelstage.system.descriptors import free_descriptors
from modelstage.system.resources import memory_headroom, usable_cores

# The AWS SDK and each of its clients open a file for each processor of the machine, whatever the cgroup has.
_CLIENT_FILES = 20  # Beyond those, and beyond its connections.
_LEAST_CLIENT_FILES = 64  # The streamer refuses to start with fewer for each.
_SPARE_FILES = 80  # For our own client, and for the rest of the process.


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


def fit_descriptors(host: Host, count: int, parts: int, *, keep_count: bool) -> tuple[int, int]:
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
