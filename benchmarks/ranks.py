"""Two ranks of a real engine, for `counted`."""

import time
from collections.abc import Callable

from benchmarks.first_token import NO_PLUGINS
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.reference import PROMPTS, acceptable_tokens, check_tokens, next_tokens
from testbed import engine, models
from testbed.process import BIN, MODELSTAGE, Process, free_port, wait_for_http
from testbed.stores import Store


def two_ranks(kind: str, *flags: str, stock: bool = False) -> Contender:
    """`kind` is tensor, data or pipeline."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        command = [MODELSTAGE, "serve", lab.llama_uri, "--head-start", lab.window]
        if stock:
            command = [BIN / "vllm", "serve", lab.llama_uri, "--load-format", "runai_streamer"]
        command += [f"--{kind}-parallel-size=2", "--api-server-count=1", *flags]

        def start() -> Sample:
            port, began = free_port(), time.monotonic()
            small = engine.pipeline_flags(port) if kind == "pipeline" else engine.engine_flags(port)
            env = lab.wipe() | engine.engine_environment(ranks=2) | (NO_PLUGINS if stock else {})
            with Process([*command, *small], env=env | store.env) as server:
                wait_for_http(f"http://127.0.0.1:{port}/health", engine.START_TIMEOUT, process=server)
                tokens, seconds = next_tokens(port, PROMPTS), time.monotonic() - began
            check_tokens(command, tokens, acceptable_tokens(lab.llama))
            return {"seconds": seconds, "weight_bytes": models.weight_bytes(lab.llama)}

        return start

    return prepare
