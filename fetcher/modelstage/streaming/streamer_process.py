"""Runs the Run:ai streamer for a reader, in a process that has its own environment and can be killed.

`downloads` describes the lines on stdin and stdout. This is run by its path, and imports nothing of
modelstage, so that it starts in milliseconds.
"""

import ctypes
import importlib.util
import json
import mmap
import os
import resource
import select
import signal
import sys
import time
from typing import Any

_PACKAGE = "runai_model_streamer"
_POLL_MILLISECONDS = 4
_BEAT_SECONDS = 0.25
_SET_PARENT_DEATH_SIGNAL = 1
_ENOUGH_FILES = 65535


def _binding() -> Any:
    """The package's `__init__` imports torch, which the binding does not need."""
    spec = importlib.util.find_spec(_PACKAGE)
    assert spec, f"{_PACKAGE} is not installed"
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.libstreamer.libstreamer")


def _bytes_read() -> int | None:
    """The streamer reports only whole ranges, so the kernel is asked. Some sandboxes keep no such count."""
    try:
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1]) or None
    except OSError:
        return None


def end_with_parent() -> None:
    """Even if this process is frozen by then."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def main() -> None:
    end_with_parent()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_FILES)), hard))
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the streamer prints is no answer.
    binding = _binding()
    streamer, setup = binding.runai_start(), json.loads(sys.stdin.buffer.raw.readline())  # type: ignore[union-attr]
    if setup["credentials"]:
        binding.runai_set_credentials(streamer, binding.S3Credentials(**setup["credentials"]))
    window = mmap.mmap(setup["window"], 0)
    base = ctypes.addressof(ctypes.c_char.from_buffer(window))
    running: dict[int, int] = {}
    unread, beat_at, counted = b"", 0.0, _bytes_read()
    while True:
        if time.monotonic() >= beat_at:
            beat_at, before, counted = time.monotonic() + _BEAT_SECONDS, counted, _bytes_read()
            answers.write(json.dumps({"received": before and counted and counted - before}) + "\n")
        if select.select([0], [], [], 0 if running else _BEAT_SECONDS)[0]:
            if not (more := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + more).split(b"\n")
            for address, key, offset, size, *_ in map(json.loads, lines):
                path = setup["root"] + key
                running[binding.runai_request(streamer, [path], [1], [offset], [size], [base + address])] = (
                    address
                )
        if not running:
            continue
        try:
            code, request, *_ = binding.runai_response(streamer, _POLL_MILLISECONDS)
        except TimeoutError:
            continue
        failure = os.fsdecode(binding.runai_response_str(code)) if code else None
        if failure and failure.lower().startswith("unknown"):  # It may still write there, until we end.
            raise RuntimeError(failure)
        answers.write(json.dumps({"address": running.pop(request), "failure": failure}) + "\n")


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:
        pass
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # The streamer's destructors would wait for its reads.
