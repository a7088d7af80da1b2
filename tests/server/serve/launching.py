"""Seeing what `serve` gives vLLM, or that it started none."""

import contextlib
import json
from pathlib import Path

from testbed.process import Process, wait_until
from testbed.procfs import is_gone


@contextlib.contextmanager
def launched(command, env):
    """The supervisor, and the arguments and environment that it gave vLLM."""
    with Process(command, env=env) as process:
        child = Path(f"/proc/{process.wait_for_event('vllm_started')['pid']}")
        # Popen returns while both are still empty. The kernel fills in the environment last.
        environ = wait_until((child / "environ").read_text, process=process, what="the exec to finish")
        variables = dict(item.split("=", 1) for item in environ.split("\0")[:-1])
        descriptor = (child / "cmdline").read_text().split("\0")[-2]
        arguments, later = json.loads(Path(f"/proc/{process.pid}/fd/{descriptor}").read_text())
        yield process, arguments, variables | later


def loader_options(arguments):
    return json.loads(arguments[arguments.index("--model-loader-extra-config") + 1])["modelstage"]


def refused(result):
    assert not result.named("vllm_started")
    assert all(is_gone(event["pid"]) for event in result.named("vllm_importing"))
    return result.code, result.reason
