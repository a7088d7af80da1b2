"""Child processes with a clean environment, and the ports and HTTP through which tests watch them.

result = modelstage("fetch", bucket.uri("m"), dest, env=bucket.store.env)
assert (result.code, result.reason) == (4, "shard_missing")

with start_modelstage("fetch", ..., "--sidecar", "--listen", f"127.0.0.1:{port}", env=env) as sidecar:
    wait_for_http(f"http://127.0.0.1:{port}/readyz", process=sidecar)
    assert sidecar.stop().code == 0
"""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from testbed.procfs import descendants

T = TypeVar("T")
Env = Mapping[str, str | os.PathLike | None]

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
MODELSTAGE = BIN / "modelstage"
SETTINGS_PREFIXES = ("AWS_", "S3_", "MODELSTAGE_", "RUNAI_")

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports_given: set[int] = set()


def clean_environment(env: Env | None = None) -> dict[str, str]:
    """This process's environment without any store or product setting, plus `env`. None unsets a name."""
    merged = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS_PREFIXES)}
    merged |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "no_proxy": "*",
        **(env or {}),
    }
    return {name: str(value) for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class Result:
    """What a process has written. `code` is None while it runs, and -N if signal N killed it."""

    code: int | None
    stdout: str
    stderr: str

    @property
    def events(self) -> list[dict[str, Any]]:
        """The JSON log lines of stderr, in order. Other lines, such as vLLM's, are left out."""
        events = []
        for line in self.stderr.splitlines():
            with contextlib.suppress(ValueError):
                # vLLM puts the name of the process before each line of its workers.
                events.append(json.loads(line[line.index('{"') :]))
        return events

    def named(self, name: str) -> list[dict[str, Any]]:
        """The log events called `name`."""
        return [event for event in self.events if event.get("event") == name]

    @property
    def reason(self) -> str | None:
        """The slug of the last `failed` event, if there is one."""
        failures = self.named("failed")
        return failures[-1]["reason"] if failures else None

    def __repr__(self) -> str:
        return f"exit code {self.code}\n--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-6000:]}"


class Process:
    """A command running in the background. Leaving its `with` block ends it and its descendants."""

    def __init__(self, command: Sequence[object], *, env: Env | None = None, **popen: Any) -> None:
        # Files, because a pipe that nobody reads would block a talkative child.
        self._logs = [tempfile.TemporaryFile("ab+") for _ in range(2)]  # noqa: SIM115 - closed by close()
        self._final: Result | None = None
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            env=clean_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=self._logs[0],
            stderr=self._logs[1],
            start_new_session=True,
            **popen,
        )
        self.pid = self.popen.pid

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def result(self) -> Result:
        """The output so far. It stays readable after the `with` block."""
        if self._final:
            return self._final
        code = self.popen.poll()
        out, err = (os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0) for log in self._logs)
        return Result(code, out.decode(errors="replace"), err.decode(errors="replace"))

    def wait(self, timeout: float = 60) -> Result:
        """Wait for the exit. Raises TimeoutError, with the output, if it does not come."""
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{self.popen.args} still runs after {timeout} s: {self.result()}") from None
        return self.result()

    def wait_for_event(self, name: str, timeout: float = 60) -> dict[str, Any]:
        """The first log event called `name`, once it has been written."""
        return wait_until(lambda: self.result().named(name), timeout, process=self, what=f"event {name}")[0]

    def stop(self, sig: int = signal.SIGTERM, timeout: float = 30) -> Result:
        """Signal the process alone, as a container runtime does, and wait for its exit."""
        self.popen.send_signal(sig)
        return self.wait(timeout)

    def close(self) -> None:
        if self._final:
            return
        # A supervisor's children have process groups of their own.
        family = descendants(self.pid) if self.running else []
        with contextlib.suppress(TimeoutError):
            self.stop(timeout=10)
        for pid in (-self.pid, *family):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._final = self.wait()
        for log in self._logs:
            log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run(command: Sequence[object], *, env: Env | None = None, timeout: float = 60, **popen: Any) -> Result:
    """Run any command to its end. A non-zero exit code is returned, not raised."""
    with Process(command, env=env, **popen) as process:
        return process.wait(timeout)


def modelstage(*args: object, env: Env | None = None, timeout: float = 60, **popen: Any) -> Result:
    """Run the installed `modelstage` to its end. It sees no AWS_ or MODELSTAGE_ variable but `env`'s."""
    return run([MODELSTAGE, *args], env=env, timeout=timeout, **popen)


def start_modelstage(*args: object, env: Env | None = None, **popen: Any) -> Process:
    """Start the installed `modelstage` in the background."""
    return Process([MODELSTAGE, *args], env=env, **popen)


def free_port() -> int:
    """A loopback port that is free now, and that no process of this test run has been given before."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        # Below vLLM's 29500s and the kernel's ephemeral range, so that nothing takes it in the meantime.
        port = random.SystemRandom().randrange(15000 + worker, 29000, workers)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _ports_given:
                _ports_given.add(port)
                return port


def wait_until(
    probe: Callable[[], T], timeout: float = 30, *, process: Process | None = None, what: str = "a condition"
) -> T:
    """Poll `probe` and return its first true value. Fails early, with the output, if `process` exits."""
    deadline = time.monotonic() + timeout
    while True:
        exited = process is not None and not process.running
        if value := probe():
            return value
        if exited:
            raise RuntimeError(f"The process ended while we waited for {what}: {process.result()}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}. {process.result() if process else ''}")
        time.sleep(0.05)


def http(url: str, body: object = None, timeout: float = 10) -> tuple[int, str]:
    """GET `url`, or POST `body` to it as JSON. Returns status and text; the status is 0 if nobody answers."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with _direct.open(request, timeout=timeout) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def wait_for_http(
    url: str, timeout: float = 30, *, status: int = 200, process: Process | None = None
) -> None:
    """Wait until a GET of `url` gives `status`."""
    wait_until(lambda: http(url)[0] == status, timeout, process=process, what=f"{status} from {url}")
