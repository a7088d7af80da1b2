"""`make demo`: a small chat model goes from an embedded S3 into vLLM, and answers a question.

The fetcher and the server run as they would in a pod: two processes that share a directory.
"""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from testbed import engine, models
from testbed.process import Process, free_port, http, modelstage, start_modelstage, wait_for_http, wait_until
from testbed.stores import moto_server

PUSH_TIMEOUT = 300


def say(text: str) -> None:
    print(text, flush=True)


def follow(status_url: str, fetcher: Process, server: Process) -> dict[str, Any]:
    """Print each phase that the fetcher reports, and return its status once vLLM serves."""
    began, seen = time.monotonic(), None

    def serving() -> dict[str, Any] | None:
        nonlocal seen
        if not fetcher.running:
            raise RuntimeError(f"The fetcher stopped: {fetcher.result()}")
        status = json.loads(http(status_url)[1])
        phase = status["phase"]
        if phase == "loading":
            phase += f" {(status['progress'] or 0) // 0.25 * 0.25:.0%}"
        if phase != seen:
            seen = phase
            say(f"  {time.monotonic() - began:5.1f} s  {phase}")
        time.sleep(0.2)
        return status if phase == "serving" else None

    return wait_until(serving, engine.START_TIMEOUT, process=server, what="vLLM to serve")


def report(status: dict[str, Any]) -> None:
    for rank, load in status["ranks"].items():
        say(
            f"Rank {rank} loaded {load['loaded_bytes'] / 1e6:.0f} MB in {load['seconds']:.2f} s: "
            f"{load['bytes_per_second'] / 1e6:.0f} MB/s. "
            f"{load['head_start_bytes'] / 1e6:.0f} MB of it had been fetched ahead while vLLM booted."
        )
    say("Seconds in each phase:")
    for phase, seconds in status["phase_seconds"].items():
        if phase not in ("serving", "failed"):
            say(f"  {phase:<11}{seconds:6.2f}")


def run(question: str) -> None:
    say(f"Getting {models.SMOLLM2} and saving it in shards")
    model = models.smollm2()
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(moto_server())
        source = store.bucket("models").uri(models.SMOLLM2)
        say(f"$ modelstage push {model} {source}")
        pushed = modelstage("push", model, source, env=store.env, timeout=PUSH_TIMEOUT)
        if pushed.code != 0:
            raise RuntimeError(f"The push failed: {pushed}")
        digest = pushed.stdout.splitlines()[0]
        say(f"Uploaded it to {source}, in an embedded S3 at {store.endpoint}. Its digest is {digest}")

        shared = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelstage-demo-")))
        # Head start needs a volume in memory, as `emptyDir: {medium: Memory}` is in a pod.
        state = stack.enter_context(tempfile.TemporaryDirectory(prefix="modelstage-demo-", dir="/dev/shm"))
        sidecar, port = f"127.0.0.1:{free_port()}", free_port()
        fetch = ["fetch", source, str(shared / "model"), "--sidecar", "--listen", sidecar]
        fetch += ["--expect-digest", digest]
        serve = ["serve", str(shared / "model"), *engine.engine_flags(port)]
        # The server is given credentials only. It learns the endpoint and the region from the manifest.
        server_env = store.credentials.env | engine.engine_environment() | {"HOME": str(shared)}

        processes = []
        for command, env in ((fetch, store.env), (serve, server_env)):
            say(f"$ modelstage {' '.join(command)} --state-dir {state}")
            processes.append(stack.enter_context(start_modelstage(*command, "--state-dir", state, env=env)))
        fetcher, server = processes
        wait_for_http(f"http://{sidecar}/healthz", process=fetcher)
        say(f"Starting vLLM on the {'GPU' if engine.on_gpu() else 'CPU'}")
        status = follow(f"http://{sidecar}/status", fetcher, server)

        name = engine.ask(port, "/v1/models")["data"][0]["id"]
        say(f"\nYou: {question}\n{name}: {engine.chat(port, question)}\n")
        report(status)
    say("Stopped the server, the fetcher and the store.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    # The children have sessions of their own, so they end only if this process unwinds.
    for sig in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(sig, lambda number, _: sys.exit(128 + number))
    try:
        run(parser.parse_args().question)
    except (RuntimeError, TimeoutError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
