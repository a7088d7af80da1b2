"""A start from a checkpoint that also holds its draft."""

import json
import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.first_token import NO_PLUGINS
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.reference import PROMPTS, acceptable_tokens, check_tokens, next_tokens
from testbed import engine, models
from testbed.process import BIN, MODELSTAGE, Process, free_port, wait_for_http
from testbed.stores import Store

MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
# 453 MB. The draft reads the embedding and the head again, which are 3.7% of that.
SIZE = replace(models.DEEP, hidden=512, layers=15, heads=8)


def with_draft(*, stock: bool = False) -> Contender:
    """The draft is one more layer of the checkpoint, for multi-token prediction."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        model = models.with_draft(models.DEEP if lab.small else SIZE, models.SMALL_VOCABULARY)
        uri, size = lab.bucket.upload(model, "with-draft"), models.weight_bytes(model)
        command = [MODELSTAGE, "serve", uri]
        if stock:
            command = [BIN / "vllm", "serve", uri, "--load-format", "runai_streamer"]
        command += ["--speculative-config", MTP]

        def start() -> Sample:
            port, began = free_port(), time.monotonic()
            env = lab.wipe() | engine.engine_environment() | (NO_PLUGINS if stock else {})
            with Process([*command, *engine.engine_flags(port)], env=env | store.env) as server:
                wait_for_http(f"http://127.0.0.1:{port}/health", engine.START_TIMEOUT, process=server)
                tokens, seconds = next_tokens(port, PROMPTS), time.monotonic() - began
            check_tokens(command, tokens, acceptable_tokens(model))
            return {"seconds": seconds, "weight_bytes": size}

        return start

    return prepare
