"""What the supervisor tells vLLM's first process once the model is ready.

That process starts before there is a model to name. The message goes into a file in memory, so that writing
it never blocks, and the end of the process's standard input says that it is there.
"""

import json
import os
import sys
from typing import NamedTuple

ENTRY_MODULE = "modelstage_vllm.boot.entry"
PLAIN = "plain"
"""In place of a --boot value: run vLLM's own entry module and have it spawn, without the fast boot."""
USAGE_ERROR = 2
"""vLLM's exit code for a flag that it does not understand."""


class Handover(NamedTuple):
    """The arguments of `vllm serve`, and the variables that were not known when the process started."""

    arguments: list[str]
    variables: dict[str, str]


def send(descriptor: int, handover: Handover) -> None:
    os.pwrite(descriptor, json.dumps(handover).encode(), 0)


def receive(descriptor: int) -> Handover:
    """Wait for the message. If the supervisor has gone without one, exit."""
    sys.stdin.buffer.read()
    with open(descriptor, "rb") as file:
        data = file.read()
    if not data:
        sys.exit(1)
    return Handover(*json.loads(data))
