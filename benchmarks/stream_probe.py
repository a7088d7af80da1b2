"""Streams one model once, in a fresh process, and prints its time, memory and fingerprints as JSON.

python -m benchmarks.stream_probe DEVICE modelstage MODEL_URI
python -m benchmarks.stream_probe DEVICE streamer SHARD_URI…

Imports and staging come before the clock starts. Setting up the clients comes after.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from runai_model_streamer import SafetensorsStreamer

from benchmarks.fingerprints import fingerprint


def with_streamer_defaults(shards: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM's runai_streamer loader does this, and then copies each tensor once more."""
    with SafetensorsStreamer() as streamer:
        streamer.stream_files(shards)
        yield from streamer.get_tensors()


def with_modelstage(uri: str) -> Iterator[tuple[str, torch.Tensor]]:
    from modelstage import StagedModel
    from modelstage_vllm.streaming.stream import stream_model

    # In another process, as for a worker of vLLM, so that nothing of the S3 client is warm.
    subprocess.run([sys.executable, "-m", "modelstage", "fetch", uri, Path.home() / "staged"], check=True)
    staged = StagedModel.open(Path.home() / "staged")

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        yield from stream_model(staged)

    return tensors()


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def main(device: str, contender: str, *uris: str) -> None:
    tensors = with_modelstage(*uris) if contender == "modelstage" else with_streamer_defaults(list(uris))
    torch.zeros(1, device=device)
    # Resets VmHWM, the peak of resident memory.
    Path("/proc/self/clear_refs").write_text("5")
    before, began = memory("VmRSS"), time.monotonic()
    found = {}
    for name, tensor in tensors:
        tensor.to(device)
        found[name] = fingerprint(tensor.reshape(-1).view(torch.uint8).numpy())
        del tensor
    if device != "cpu":
        torch.cuda.synchronize()
    seconds = time.monotonic() - began
    print(json.dumps({"seconds": seconds, "memory_bytes": memory("VmHWM") - before, "fingerprints": found}))


if __name__ == "__main__":
    main(*sys.argv[1:])
