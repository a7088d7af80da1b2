"""What is measured: which contenders meet on which link."""

from dataclasses import dataclass

from benchmarks import fetches
from benchmarks.first_token import Starts
from benchmarks.lab import Contender
from benchmarks.ranks import two_ranks
from benchmarks.streams import Streams

CAP = 50e6


@dataclass(frozen=True)
class Scenario:
    """Ratios are to the first contender. With neither cap nor latency, no relay is in the way."""

    title: str
    contenders: dict[str, Contender]
    bytes_per_second: float | None = None
    latency: float = 0
    needs_gpu: bool = False
    is_count: bool = False
    """It counts bytes, so one run tells all and its time means nothing."""


eager, compiled = Starts(eager=True), Starts(eager=False)
to_cpu, to_cuda = Streams("cpu"), Streams("cuda")

SCENARIOS = {
    "start-capped": Scenario(
        "First token, 50 MB/s and 20 ms link, eager",
        {
            "stock": eager.stock,
            "s5cmd": eager.s5cmd,
            "defaults": eager.defaults,
            "everything": eager.everything,
            "floor": eager.floor,
        },
        CAP,
        0.02,
    ),
    "start-compiled": Scenario(
        "First token, loopback, compiled", {"stock": compiled.stock, "everything": compiled.everything}
    ),
    "start-loopback": Scenario(
        "First token, loopback, eager", {"stock": eager.stock, "defaults": eager.defaults}
    ),
    "stream-loopback": Scenario(
        "Stream alone, loopback",
        {"streamer": to_cpu.streamer, "s5cmd": to_cpu.s5cmd, "modelstage": to_cpu.modelstage},
    ),
    "stream-cuda": Scenario(
        "Stream alone, loopback, into GPU memory",
        {"streamer": to_cuda.streamer, "modelstage": to_cuda.modelstage},
        needs_gpu=True,
    ),
    "stream-capped": Scenario(
        "Stream alone, 50 MB/s and 20 ms", {"modelstage": to_cpu.modelstage}, CAP, 0.02
    ),
    "stream-distant": Scenario(
        "Stream alone, 50 MB/s and 100 ms", {"modelstage": to_cpu.modelstage}, CAP, 0.1
    ),
    "fetch-smollm2": Scenario(
        "`fetch` of SmolLM2, 20 ms",
        {"kserve": fetches.kserve, "modelstage": fetches.modelstage},
        latency=0.02,
    ),
    "fetch-many": Scenario(
        "`fetch` of 600 tensors a shard, 20 ms",
        {"50-shards": fetches.modelstage_with_shards(50), "500-shards": fetches.modelstage_with_shards(500)},
        latency=0.02,
    ),
    "ranks": Scenario(
        "Two ranks",
        {
            "stock-tensor": two_ranks("tensor", stock=True),
            "tensor": two_ranks("tensor"),
            "distributed": two_ranks("tensor", "--model-loader-extra-config", '{"distributed": true}'),
            "stock-pipeline": two_ranks("pipeline", stock=True),
            "pipeline": two_ranks("pipeline", "--head-start", "0"),
        },
        is_count=True,
    ),
    # Last, because its 15 GB push everything else out of the page cache.
    "stream-tenfold": Scenario(
        "Stream alone, loopback, ten times the size", {"modelstage": to_cpu.modelstage_tenfold}
    ),
}

LABELS = {
    "stock": "stock vllm serve s3://",
    "s5cmd": "s5cmd to tmpfs",
    "defaults": "modelstage, defaults",
    "everything": "modelstage, everything on",
    "floor": "floor: dummy weights, warm",
    "streamer": "streamer defaults",
    "kserve": "kserve-storage, skipping weights",
    "stock-tensor": "stock, tensor parallel",
    "stock-pipeline": "stock, pipeline parallel",
}
