"""vLLM's first process, and the process group that it leads."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

from modelstage.options import Options, variable_of
from modelstage.status.logs import log
from modelstage_vllm.boot import handover
from modelstage_vllm.engine import channel

STOP_SECONDS = 5.0
"""What vLLM gets to stop when it has no request to finish."""
_TICK = 0.05
_TRACKER = b"multiprocessing.resource_tracker"
_TRACKER_SECONDS = 5.0


class VllmProcess:
    """It imports vLLM at once, and waits for `hand_over`. Leaving the `with` block kills it."""

    def __init__(self, boot: str, options: Options) -> None:
        self.channel = channel.Channel()
        self._message = os.memfd_create("modelstage-handover")
        self._process = subprocess.Popen(
            # -P: a file in the working directory must not stand in for one of vLLM's imports.
            [sys.executable, "-P", "-m", handover.ENTRY_MODULE, boot, str(self._message)],
            # Each of vLLM's processes reports there, not only those that load.
            env=os.environ
            | {variable_of("state_dir"): str(options.state_dir or ""), channel.VARIABLE: self.channel.name},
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
            await asyncio.sleep(_TICK)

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
        time.sleep(_TICK)


def _commands_in(group: int) -> dict[int, bytes]:
    """The command lines of the group's processes. One that has ended has none."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(pid := int(path.name)) == group and (command := (path / "cmdline").read_bytes()):
                found[pid] = command
    return found
