"""vLLM's processes: starts them, watches them, and says why they ended and whether a second try may help."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options, variable_of
from modelstage.status.logs import is_terminal, log, report_failure
from modelstage.status.progress import Progress
from modelstage.status.records import FAILED, FETCHER, read_records, record_path
from modelstage.status.summary import summarise
from modelstage_vllm import compat
from modelstage_vllm.boot import handover
from modelstage_vllm.engine.channel import VARIABLE, Channel, Event

STOP_SECONDS = 5.0
"""What vLLM gets to stop when it has no request to finish."""
_STOPPING_TICK = 0.05
_TRACKER = b"multiprocessing.resource_tracker"
_TRACKER_SECONDS = 5.0
_TICK = 0.1
_SERVING_TICK = 1.0
_RECENT_SECONDS = 120.0  # vLLM has survived an older error.
_MIN_SILENCE = 10.0
_LONGEST_TICK = 1.0  # After a longer one, we were paused ourselves, and the ranks most likely with us.
_KILLED = 128 + signal.SIGKILL
_MAX_CAUSE = 1500
_SIGNALS = {128 + each: each for each in signal.Signals}


class VllmProcess:
    """vLLM's first process. It imports at once, and waits for `hand_over`. Leaving `with` kills its group."""

    def __init__(self, boot: str, options: Options) -> None:
        self.channel = Channel()
        self._message = os.memfd_create("modelstage-handover")
        self._process = subprocess.Popen(
            # -P: a file in the working directory must not stand in for one of vLLM's imports.
            [sys.executable, "-P", "-m", handover.ENTRY_MODULE, boot, str(self._message)],
            # Each of vLLM's processes reports there, not only those that load.
            env=os.environ
            | {variable_of("state_dir"): str(options.state_dir or ""), VARIABLE: self.channel.name},
            stdin=subprocess.PIPE,
            pass_fds=[self._message],
            process_group=0,
        )
        self._killed = False
        log.info("vllm_importing", pid=self._process.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        os.close(self._message)
        self.channel.socket.close()

    @property
    def code(self) -> int | None:
        """The exit code as a shell gives it, or None while the process runs."""
        code = self._process.poll()
        return 128 - code if code and code < 0 else code

    def hand_over(self, message: handover.Handover) -> None:
        handover.send(self._message, message)
        if self._process.stdin:
            self._process.stdin.close()
        log.info("vllm_started", pid=self._process.pid)

    async def ended(self) -> None:
        while self.code is None:
            await asyncio.sleep(_STOPPING_TICK)

    async def stop(self, grace: float) -> None:
        """SIGTERM for vLLM, which stops its own workers; then SIGKILL for whatever is left of the group."""
        try:
            self._process.terminate()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ended(), grace)
        finally:  # A second signal skips the wait.
            self._kill()

    def reap_orphans(self) -> None:
        """As a container's first process, we inherit every process whose parent has gone."""
        with contextlib.suppress(ChildProcessError):
            while (
                ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ) and ended.si_pid != self._process.pid:
                os.waitpid(ended.si_pid, 0)

    def _kill(self) -> None:
        if not self._killed:  # Afterwards, the group's number may become another's.
            self._killed = True
            _kill_all_but_trackers(self._process.pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _kill_all_but_trackers(group: int) -> None:
    """Python's resource trackers remove vLLM's segments from /dev/shm once the rest have gone, and end."""
    deadline = time.monotonic() + _TRACKER_SECONDS
    while (members := _commands_in(group)) and time.monotonic() < deadline:
        for pid, command in members.items():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT if _TRACKER in command else signal.SIGKILL)
        time.sleep(_STOPPING_TICK)


def _commands_in(group: int) -> dict[int, bytes]:
    """The command lines of the group's processes. One that has ended has none."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(pid := int(path.name)) == group and (command := (path / "cmdline").read_bytes()):
                found[pid] = command
    return found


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


def may_try_again(ending: VllmExit, *, headless: bool) -> bool:
    """Not for a named failure or a mistyped flag. A headless node ends with 0 when its workers die."""
    failed = bool(ending.code) or headless
    return failed and not (ending.served or ending.error or ending.code == handover.USAGE_ERROR)


def fast_boot_to_blame(ending: VllmExit, *, in_group: bool) -> str | None:
    """Why the fast boot may be the cause. None if vLLM would have failed just so without it."""
    if not compat.is_tested():  # It had no fast boot.
        return None
    if Event.FORK_UNSAFE in ending.events:
        return "a fork would not have been safe"
    if Event.SETTINGS_AT_FAULT in ending.events or ending.code == _KILLED:
        return None
    if in_group and Event.RANKS_MET in ending.events:
        return None  # Its ranks have met those of the other nodes, which would not wait for it again.
    if Event.READING_FLAGS not in ending.events:
        return f"vLLM exited with code {ending.code} before it read its flags"
    if Event.FORKED in ending.events:
        return f"vLLM exited with code {ending.code} after it had forked"
    return None


def exit_code(
    ending: VllmExit, cause: str | None, options: Options, progress: Progress, *, only_help: bool
) -> int:
    if ending.error:  # It has been counted.
        return report_failure(ending.error, options.termination_log)
    # When an engine or a worker dies, vLLM shuts down in good order, with 0. Nobody asked it to.
    code = ending.code or int(not only_help)
    if code:
        problem = f"vLLM exited with code {ending.code} while {summarise(progress.all_records()).phase}."
        if _SIGNALS.get(ending.code) is signal.SIGKILL:
            problem += " Something killed it, most often for lack of memory."
        elif ending.code in _SIGNALS:
            problem += f" It got {_SIGNALS[ending.code].name}."
        elif not (ending.code or cause):
            problem += " Its engine ended without an error, as when it is killed for lack of memory."
        if cause:
            problem += f" Its error was: {textwrap.shorten(cause, _MAX_CAUSE).rstrip('.')}."
        remedy = "The container's log has the rest (kubectl logs --previous)."
        if is_terminal():
            remedy = "Its own log, above, has the rest."
        if ending.code == handover.USAGE_ERROR:
            remedy = "Correct the flag. `modelstage serve --help` leads to those of vLLM."
        progress.failed(error := ModelstageError(Reason.VLLM_FAILED, problem, remedy))
        report_failure(error, options.termination_log)
    return code


def forget_earlier_run(progress: Progress, keep: str = "") -> None:
    """Keep the counters of the processes that ran before, and drop their phases and failures."""
    for name, record in read_records(progress.state_dir).items():
        if name not in (FETCHER, keep) and progress.state_dir:
            progress.inherit(record)
            if name == progress.name:
                progress.is_a_restart()
            with contextlib.suppress(OSError):
                record_path(progress.state_dir, name).unlink()
