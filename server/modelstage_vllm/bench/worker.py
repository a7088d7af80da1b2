"""The child process of `modelstage_vllm.bench.command`: a job on stdin, its measurement on stdout."""

import hashlib
import re
import sys
import time
from pathlib import Path

import msgspec
import torch

from modelstage.commands.lifecycle import exit_now
from modelstage.errors import as_failure
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.status.records import Failure
from modelstage_vllm.bench.command import Measurement, StreamJob
from modelstage_vllm.streaming.settings import settings_for
from modelstage_vllm.streaming.stream import stream_tensors


def _run(job: StreamJob) -> Measurement:
    settings = settings_for(job.device, Options(device_ring=job.device_ring, timeout=job.timeout))
    progress = Progress(Path(job.state_dir) if job.state_dir else None, "trial")
    digest, before, began = hashlib.sha256(), _memory("VmRSS"), time.monotonic()
    for _, tensor in stream_tensors(job.manifest, job.reads, settings, progress):
        if job.hashed:
            digest.update(tensor.numpy())
        del tensor
    if settings.destination != "cpu":
        torch.cuda.synchronize(settings.destination)
    return Measurement(
        seconds=time.monotonic() - began, peak_bytes=_memory("VmHWM") - before, sha256=digest.hexdigest()
    )


def _memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


if __name__ == "__main__":
    try:
        outcome = _run(msgspec.json.decode(sys.stdin.buffer.read(), type=StreamJob))
    except Exception as error:
        outcome = Measurement(failure=Failure.of(as_failure(error)))
    print(msgspec.json.encode(outcome).decode())
    exit_now(0)
