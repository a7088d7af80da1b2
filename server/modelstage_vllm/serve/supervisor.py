"""Watches vLLM's processes until they end, and finds out why."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.status.records import FAILED
from modelstage.status.summary import summarise
from modelstage_vllm.engine.channel import Channel, Event
from modelstage_vllm.serve.child import STOP_SECONDS, VllmProcess

_TICK = 0.1
_SERVING_TICK = 1.0
_RECENT_SECONDS = 120.0  # vLLM has survived an older error.
_MIN_SILENCE = 10.0
_LONGEST_TICK = 1.0  # After a longer one, we were paused ourselves, and the ranks most likely with us.


@dataclass(frozen=True)
class VllmExit:
    """How one run of vLLM ended, and what its processes had told by then."""

    code: int
    events: Set[Event] = frozenset()
    error: ModelstageError | None = None
    """What a rank reported, or the supervisor found."""
    cause: str | None = None
    """The first of vLLM's own last errors. Those after it are the processes that it brought down."""

    @property
    def served(self) -> bool:
        return Event.SERVING in self.events


async def supervise(
    child: VllmProcess,
    options: Options,
    progress: Progress,
    on_serving: Callable[[], None],
    drain: Callable[[VllmProcess], Awaitable[float]] | None = None,
) -> VllmExit:
    """Return when vLLM has ended. If this is cancelled, vLLM is drained and stopped first.

    `drain` returns the seconds that vLLM may then take to stop.
    """
    channel, served, grace = child.channel, False, min(options.grace_period, STOP_SECONDS)
    watchdog = _Watchdog(options.timeout, channel)
    asyncio.get_running_loop().add_reader(channel.socket, channel.receive)
    try:
        while channel.failure is None and child.code is None:
            await asyncio.sleep(_SERVING_TICK if served else _TICK)
            watchdog.look()
            if served:
                child.reap_orphans()
            elif served := Event.SERVING in channel.events:
                progress.enter("serving")
                on_serving()
    except asyncio.CancelledError:
        if drain:
            grace = 0  # A second signal ends the drain, and skips the wait.
            grace = await drain(child)
        raise
    finally:
        await child.stop(grace)
        asyncio.get_running_loop().remove_reader(channel.socket)
    while channel.receive():
        pass
    # A rank has counted its own failure, unless it could not write its record.
    if channel.failure and summarise(progress.all_records()).phase != FAILED:
        progress.failed(channel.failure)
    recent = (text for at, text in channel.errors if time.monotonic() - at < _RECENT_SECONDS)
    return VllmExit(child.code or 0, channel.events, channel.failure, next(recent, None))


class _Watchdog:
    """A loader ends its own stalls. This is for one that cannot even say that it is waiting."""

    def __init__(self, timeout: float, channel: Channel) -> None:
        self._limit = max(timeout, _MIN_SILENCE)
        self._channel = channel
        self._looked_at = time.monotonic()

    def look(self) -> None:
        before, self._looked_at = self._looked_at, time.monotonic()
        silences = self._channel.silences
        for rank in silences:
            silences[rank] += min(self._looked_at - before, _LONGEST_TICK)
            if silences[rank] > self._limit:
                self._channel.failure = self._channel.failure or ModelstageError(
                    Reason.STORE_STALLED,
                    f"Rank {rank} has been frozen in its load for {silences[rank]:.0f} s.",
                    "Check the node's memory pressure and the GPU driver's log, or raise --timeout.",
                )
