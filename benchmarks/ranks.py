"""How often two ranks read the checkpoint, counted at the store. The model is tiny and untied."""

import time
from collections.abc import Callable

from benchmarks.first_token import NO_PLUGINS
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.reference import PROMPTS, acceptable_tokens, check_tokens, next_tokens
from testbed import engine, faults, models
from testbed.process import BIN, MODELSTAGE, Process, free_port, wait_for_http
from testbed.relay import Relay
from testbed.stores import Store


def two_ranks(kind: str, *flags: str, stock: bool = False) -> Contender:
    """`kind` is tensor or pipeline."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        model = models.llama()
        uri, size = (
            lab.bucket.upload(model, "tiny"),
            sum(f.stat().st_size for f in model.glob("*.safetensors")),
        )
        command = [MODELSTAGE, "serve", uri]
        if stock:
            command = [BIN / "vllm", "serve", uri, "--load-format", "runai_streamer"]
        command += [f"--{kind}-parallel-size=2", *flags]

        def start() -> Sample:
            port, began = free_port(), time.monotonic()
            small = engine.pipeline_flags(port) if kind == "pipeline" else engine.engine_flags(port)
            env = lab.wipe() | engine.engine_environment(ranks=2) | (NO_PLUGINS if stock else {})
            with Relay(store) as relay, Process([*command, *small], env=env | relay.env) as server:
                wait_for_http(f"http://127.0.0.1:{port}/health", engine.START_TIMEOUT, process=server)
                tokens, seconds = next_tokens(port, PROMPTS), time.monotonic() - began
            check_tokens(command, tokens, acceptable_tokens(model))
            return {
                "seconds": seconds,
                "checkpoints_read": relay.bytes_sent(faults.reads(".safetensors")) / size,
            }

        return start

    return prepare
