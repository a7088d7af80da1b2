"""Decoding after the start. The servers stay up and take short turns, since the machine's speed drifts."""

import time
from collections.abc import Callable

from benchmarks.checks import WrongOutputError
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.reference import PROMPTS, acceptable_tokens, check_tokens, next_tokens
from testbed import engine
from testbed.process import free_port, start_modelstage, wait_for_http
from testbed.stores import Store

TOKENS = 16
# After an answer, vLLM's processes spin for a second before they sleep.
SETTLE_SECONDS = 1.2


def after_boot(boot: str) -> Contender:
    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        port = free_port()
        command = ["serve", lab.llama_uri, "--boot", boot, "--cache-dir", lab.disk / boot]
        command += [
            *engine.engine_flags(port),
            *(["--gpu-memory-utilization", 0.3] if engine.on_gpu() else []),
        ]
        env = store.env | engine.engine_environment() | {"HOME": str(lab.disk / boot)}
        server = lab.until_scenario_ends.enter_context(start_modelstage(*command, env=env))
        method = server.wait_for_event("serving", engine.START_TIMEOUT)["boot"]["method"]
        if (method == "spawn") != (boot == "spawn"):
            raise WrongOutputError(f"--boot {boot} gave the method {method}.")
        wait_for_http(f"http://127.0.0.1:{port}/health", process=server)
        check_tokens(command, next_tokens(port, PROMPTS), acceptable_tokens(lab.llama))

        def decode() -> Sample:
            time.sleep(SETTLE_SECONDS)
            body = {"prompt": PROMPTS[0], "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
            began = time.monotonic()
            count = engine.ask(port, "/v1/completions", body)["usage"]["completion_tokens"]
            seconds = time.monotonic() - began
            return {"seconds": seconds, "tokens_per_second": count / seconds}

        return decode

    return prepare
