"""STAGED DEVICE works|fails: one rank as vLLM runs it, with a budget and on a stream of its own."""

import contextlib
import json
import sys

import torch
from exact_rank import describe

from modelstage import StagedModel
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.staged import ShardRead
from modelstage.status.logs import log_to_stderr
from modelstage.streaming.memory import Copier
from modelstage.streaming.tensors import Destination, stream_tensors

if __name__ == "__main__":
    staged, device, pinning = (
        StagedModel.open(sys.argv[1]),
        torch.zeros(1, device=sys.argv[2]).device,
        sys.argv[3],
    )
    log_to_stderr()
    if pinning == "fails":  # CUDA itself refuses a size of 0, and so has an error left to clear.
        call = Copier._call
        Copier._call = lambda self, name, *arguments: call(self, name, *(0 for _ in arguments))
    reads = [
        ShardRead(read.shard, [t for t in read.tensors if ".layer." in t.name]) for read in staged.reads()
    ]
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext():
        destination = Destination(device, most_bytes=40 << 20)
        kept = dict(stream_tensors(prove(staged, Policy()), reads, destination=destination))
        torch.ones(1, device=device).add_(1)
        # Only torch's own memory can be resized.
        copies = sum(each.untyped_storage().resizable() and each.device == device for each in kept.values())
        print(
            json.dumps({"tensors": {name: describe(each) for name, each in kept.items()}, "copies": copies})
        )
