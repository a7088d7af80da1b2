"""Two ranks of a real engine, for `counted`."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.first_token import NO_PLUGINS
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.reference import PROMPTS, acceptable_tokens, check_tokens, next_tokens
from testbed import engine, models
from testbed.process import BIN, MODELSTAGE, Env, Process, free_port, wait_for_http
from testbed.stores import Store


def two_ranks(kind: str, *, stock: bool = False) -> Contender:
    """`kind` is tensor, data or pipeline."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        command = [MODELSTAGE, "serve", lab.llama_uri, "--head-start", lab.window]
        if stock:
            command = [BIN / "vllm", "serve", lab.llama_uri, "--load-format", "runai_streamer"]
        command += [f"--{kind}-parallel-size=2", "--api-server-count=1"]

        flags_for = engine.pipeline_flags if kind == "pipeline" else engine.engine_flags
        env = engine.engine_environment(ranks=2) | (NO_PLUGINS if stock else {}) | store.env
        return lambda: checked_start(lab, lab.llama, command, env, flags_for)

    return prepare


def checked_start(
    lab: Lab,
    model: Path,
    command: Sequence[object],
    env: Env,
    flags_for: Callable[[int], list[str]] = engine.engine_flags,
) -> Sample:
    """One start, timed to its first tokens, which must be those of `model`. `flags_for` gets the port."""
    port, began = free_port(), time.monotonic()
    with Process([*command, *flags_for(port)], env={**lab.wipe(), **env}) as server:
        wait_for_http(f"http://127.0.0.1:{port}/health", engine.START_TIMEOUT, process=server)
        tokens, seconds = next_tokens(port, PROMPTS), time.monotonic() - began
    check_tokens(command, tokens, acceptable_tokens(model))
    return {"seconds": seconds, "weight_bytes": models.weight_bytes(model)}
