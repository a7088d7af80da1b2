"""A real Ray cluster whose nodes share no model cache, in a network that has only loopback.

@isolated
def test_something(home, engine_env):
    with minio_server() as store, ray_cluster(home, store.env | engine_env) as cluster:
        cluster.run("python", "driver.py")
"""

import contextlib
import secrets
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from testbed.process import Process, Result, run, wait_until
from tests.support.pod import with_own_folders

# Not 127.0.0.1, which Ray replaces with the address of its default route.
HEAD = "127.0.0.2"
_SETTINGS = {
    "RAY_ADDRESS": f"{HEAD}:6379",
    "RAY_AUTH_MODE": "token",  # The default from Ray 2.61 on.
    "RAY_USAGE_STATS_ENABLED": "0",
    # It would start an interpreter for each CPU that a node claims.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    # On a busy machine, Ray's workers should neither starve nor be taken for dead.
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_memory_monitor_refresh_ms": "0",
}
# An agent that chooses its own port must report it within a fixed time, or the raylet aborts.
_AGENTS = ("dashboard-agent-listen", "dashboard-agent-grpc", "metrics-export", "runtime-env-agent")


@dataclass(frozen=True)
class Cluster:
    env: dict[str, str]
    home: Path
    session: Path
    workers: dict[str, Process]
    """By address."""

    def run(self, *command: object, timeout: float = 600) -> Result:
        """Run a driver on the head, in the home directory."""
        # Or it would ask the routing table for its own address.
        env = self.env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        return run(command, env=env, cwd=self.home, timeout=timeout)

    def staged(self, address: str) -> dict[str, bytes]:
        """The manifests that this node sees, by their folder's name."""
        root = "" if address == HEAD else f"/proc/{self.workers[address].pid}/root"
        manifests = Path(f"{root}{self.home}/.cache/modelstage/models").glob("*/modelstage.json")
        return {path.parent.name: path.read_bytes() for path in manifests}

    def logs(self, pattern: str = "*") -> str:
        paths = (self.session / "logs").rglob(pattern)
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())


@contextlib.contextmanager
def ray_cluster(home: Path, env: dict[str, str], *, workers: int = 1) -> Iterator[Cluster]:
    """A head that runs nothing which needs a CPU, and workers that each have an empty ~/.cache."""
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "Use @isolated"
    # Without this file, Ray asks the clouds' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".cache").mkdir(exist_ok=True)
    env = env | _SETTINGS | {"HOME": str(home), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    start = ["ray", "start", "--block", "--object-store-memory=200000000"]
    own_disk = with_own_folders([home / ".cache"], [])

    with contextlib.ExitStack() as stack:
        # Not pytest's folder, whose name is too long for a socket.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))

        def node(address: str, prefix: list[str], *flags: str) -> Process:
            # All are on one host, so each needs ports of its own.
            first = 10000 + 1000 * int(address.rpartition(".")[2])
            ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 900}"]
            ports += [f"--{name}-port={port}" for port, name in enumerate(_AGENTS, first + 901)]
            command = [*prefix, *start, f"--node-ip-address={address}", *ports, *flags]
            process = stack.enter_context(Process(command, env=env | {"PYTHONUNBUFFERED": "1"}, cwd=home))
            stack.callback(process.stop, signal.SIGKILL)  # An orderly shutdown would only cost time.
            wait_until(lambda: "Ray runtime started" in process.result().stdout, 300, process=process)
            return process

        node(HEAD, [], "--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={scratch}")
        addresses = [f"127.0.0.{3 + number}" for number in range(workers)]
        joined = {a: node(a, own_disk, f"--address={env['RAY_ADDRESS']}", "--num-cpus=6") for a in addresses}
        cluster = Cluster(env, home, Path(scratch, "session_latest"), joined)
        try:
            yield cluster
        finally:
            # The folder is about to go, and pytest shows this only after a failure.
            print(cluster.logs("worker-*")[-30_000:], cluster.logs("raylet*.err")[-3000:])
