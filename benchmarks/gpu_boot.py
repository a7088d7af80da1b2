"""The official vLLM's boot on its CUDA platform, as far as it goes without a GPU.

The driver is a stand-in. The clock stops when the first worker initialises CUDA.
"""

import time
from collections.abc import Callable

from benchmarks.checks import WrongOutputError
from benchmarks.first_token import NO_PLUGINS
from benchmarks.lab import Contender, Lab, Sample
from testbed import engine
from testbed.nvidia import StandInDriver
from testbed.process import ROOT, Process, free_port, wait_until
from testbed.stores import Store

OFFICIAL = ROOT / ".venv-official/bin"


def until_cuda(ranks: int, *, stock: bool = False, method: str | None = None) -> Contender:
    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        driver, command = (
            StandInDriver(lab.disk / "driver"),
            [OFFICIAL / "modelstage", "serve", lab.llama_uri],
        )
        if stock:
            command = [OFFICIAL / "vllm", "serve", lab.llama_uri, "--load-format", "runai_streamer"]

        def start() -> Sample:
            driver.log.unlink(missing_ok=True)
            env = (
                lab.wipe()
                | store.env
                | engine.engine_environment()
                | driver.env
                | (NO_PLUGINS if stock else {})
            )
            env["VLLM_WORKER_MULTIPROC_METHOD"] = method
            flags = ["-tp", ranks, *engine.engine_flags(free_port())]
            began = time.monotonic()
            with Process([*command, *flags], env=env, cwd=lab.home) as server:
                first = wait_until(driver.initialised_in, engine.START_TIMEOUT, process=server)
                seconds = time.monotonic() - began
            if any(f"(APIServer pid={pid})" in server.result().stdout for pid in first):
                raise WrongOutputError(f"CUDA was initialised by the API server: {server.result()}")
            return {"seconds": seconds}

        return start

    return prepare
