"""What is measured: which contenders meet on which link."""

from dataclasses import dataclass

from benchmarks import fetches, prefetches, pushes
from benchmarks.counting import counted
from benchmarks.decoding import after_boot
from benchmarks.drafts import with_draft
from benchmarks.first_token import Starts
from benchmarks.gpu_boot import until_cuda
from benchmarks.lab import Contender
from benchmarks.ranks import two_ranks
from benchmarks.sharing import Loads
from benchmarks.streams import Streams
from benchmarks.verification import hashed_then_streamed, verified
from testbed.devices import gpus

CAP = 50e6
DISTRIBUTED = '{"distributed": true}'


@dataclass(frozen=True)
class Scenario:
    """Ratios are to the first contender. With neither cap nor latency, no relay is in the way."""

    title: str
    contenders: dict[str, Contender]
    bytes_per_second: float | None = None
    latency: float = 0
    turns: int = 1
    """For each of --runs, where a run is short and its scatter wide."""
    is_count: bool = False
    """It counts bytes, so one run tells all and its time means nothing."""


eager, compiled = Starts(eager=True), Starts(eager=False)
two = Starts(eager=True, ranks=2)
to_cpu, many = Streams(), Streams(many=True)
# As on a CPU with many cores: each worker has several OpenMP threads to pin.
bound = Starts(eager=True, env={"VLLM_CPU_OMP_THREADS_BIND": "0-1"})


def _into(gpu: str) -> dict[str, Scenario]:
    large, small, ring = Streams(gpu), Streams(gpu, many=True), Streams(gpu, device_ring=True)
    name = gpu.replace(":", "")
    return {
        f"stream-{name}": Scenario(
            f"Stream alone, loopback, into {gpu}",
            {"streamer": large.streamer, "modelstage": large.modelstage, "device-ring": ring.modelstage},
        ),
        f"stream-many-{name}": Scenario(
            f"100,000 tensors of 8 KiB, into {gpu}",
            {"streamer": small.streamer, "modelstage": small.modelstage, "buffered": small.buffered},
        ),
    }


SCENARIOS = {
    "start-capped": Scenario(
        "First token, 50 MB/s and 20 ms link, eager",
        {
            "stock": eager.stock,
            "s5cmd": eager.s5cmd,
            "defaults": eager.defaults,
            "everything": eager.everything,
        },
        CAP,
        0.02,
    ),
    "start-ranks": Scenario(
        "First token, two tensor ranks, 50 MB/s and 20 ms link, eager",
        {
            "stock": counted(two.stock, CAP, 0.02),
            "window": counted(two.window, CAP, 0.02),
            "cached": counted(two.cached, CAP, 0.02),
        },
    ),
    "start-compiled": Scenario(
        "First token, loopback, compiled", {"stock": compiled.stock, "everything": compiled.everything}
    ),
    "start-loopback": Scenario(
        "First token, loopback, eager", {"stock": eager.stock, "defaults": eager.defaults}
    ),
    "start-bound": Scenario(
        "First token, loopback, eager, two pinned threads", {"stock": bound.stock, "defaults": bound.defaults}
    ),
    **{
        f"boot-cuda-{ranks}": Scenario(
            f"vLLM 0.36 with {ranks} of a stand-in driver's GPUs, until CUDA is initialised",
            {
                "stock": until_cuda(ranks, stock=True),
                "spawning": until_cuda(ranks, method="spawn"),
                "defaults": until_cuda(ranks),
            },
        )
        for ranks in (1, 2)
    },
    "decode": Scenario(
        "Decoding 16 tokens", {"spawn": after_boot("spawn"), "defaults": after_boot("auto")}, turns=12
    ),
    "stream-loopback": Scenario(
        "Stream alone, loopback",
        {"streamer": to_cpu.streamer, "s5cmd": to_cpu.s5cmd, "modelstage": to_cpu.modelstage},
        turns=3,
    ),
    "stream-many": Scenario(
        "100,000 tensors of 8 KiB, loopback",
        {
            "cloning": many.cloning,
            "streamer": many.streamer,
            "modelstage": many.modelstage,
            "buffered": many.buffered,
        },
    ),
    "verify-stream": Scenario(
        "Verified stream, loopback",
        {
            "off": verified("with_list", "none", MODELSTAGE_VERIFY="off"),
            "crc": verified("with_crc", "crc64nvme"),
            "composite": verified("with_composite", "crc32"),
            "list": verified("with_list", "digest_list"),
            "signature": verified("signed", "signature"),
            "apart": hashed_then_streamed,
        },
        turns=3,
    ),
    "verify-many": Scenario(
        "Verified stream of 100,000 tensors, loopback",
        {
            "off": verified("with_list", "none", many=True, MODELSTAGE_VERIFY="off"),
            "list": verified("with_list", "digest_list", many=True),
        },
    ),
    "verify-start": Scenario(
        "Verified first token, loopback, eager", {"off": eager.unverified, "list": eager.pushed}, turns=2
    ),
    **{name: scenario for gpu in gpus() for name, scenario in _into(gpu).items()},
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
    "push-loopback": Scenario(
        "`push` of a folder, loopback", {"s5cmd-up": pushes.s5cmd, "modelstage": pushes.modelstage}, turns=2
    ),
    "prefetch-loopback": Scenario(
        "`prefetch`, loopback",
        {"s5cmd-down": prefetches.s5cmd(), "modelstage": prefetches.modelstage()},
        turns=2,
    ),
    "prefetch-fivefold": Scenario(
        "`prefetch`, loopback, five times the size",
        {"s5cmd-down": prefetches.s5cmd(5), "modelstage": prefetches.modelstage(5)},
    ),
    "ranks": Scenario(
        "Two ranks",
        {
            "stock-data": counted(two_ranks("data", stock=True)),
            "data": counted(two_ranks("data")),
            "distributed": counted(two_ranks("tensor", "--model-loader-extra-config", DISTRIBUTED)),
            "stock-pipeline": counted(two_ranks("pipeline", stock=True)),
            "pipeline": counted(two_ranks("pipeline")),
        },
        is_count=True,
    ),
    "draft": Scenario(
        "A draft inside the checkpoint",
        {"stock": counted(with_draft(stock=True)), "defaults": counted(with_draft())},
        is_count=True,
    ),
    "share-loopback": Scenario(
        "Eight ranks, stream alone, loopback", {"each": Loads(8), "shared": Loads(8, ranks=True)}
    ),
    "share-count": Scenario(
        "Stream alone",
        {
            "eight-each": counted(Loads(8)),
            "eight-shared": counted(Loads(8, ranks=True)),
            "four-each": counted(Loads(4)),
            "four-filling": counted(Loads(4, cache="empty")),
        },
        is_count=True,
    ),
    "cache-capped": Scenario(
        "Node cache, stream alone, 50 MB/s and 20 ms",
        {"uncached": Loads(1), "filling": Loads(1, cache="empty")},
        CAP,
        0.02,
    ),
    "cache-loopback": Scenario(
        "Node cache, stream alone, loopback",
        {"uncached": Loads(1), "filling": Loads(1, cache="empty"), "full": Loads(1, cache="full")},
        turns=2,
    ),
    # Last, because their 15 GB push everything else out of the page cache.
    "push-tenfold": Scenario(
        "`push` of a folder, loopback, ten times the size", {"modelstage": pushes.modelstage_tenfold}
    ),
    "stream-tenfold": Scenario(
        "Stream alone, loopback, ten times the size", {"modelstage": to_cpu.modelstage_tenfold}
    ),
    "share-tenfold": Scenario(
        "Stream alone, ten times the size",
        {"eight-shared": counted(Loads(8, ranks=True, is_tenfold=True))},
        is_count=True,
    ),
}

LABELS = {
    "stock": "stock vllm serve s3://",
    "s5cmd": "s5cmd to tmpfs",
    "s5cmd-up": "s5cmd cp",
    "s5cmd-down": "s5cmd cp to the same disk",
    "defaults": "modelstage, defaults",
    "spawn": "modelstage, --boot spawn",
    "spawning": "modelstage, where it must spawn",
    "cloning": "streamer defaults, cloning each",
    "buffered": "modelstage, from the window",
    "device-ring": "modelstage, --device-ring",
    "everything": "modelstage, everything on",
    "streamer": "streamer defaults",
    "kserve": "kserve-storage, skipping weights",
    "off": "--verify off",
    "crc": "by the store's CRC64NVME",
    "composite": "by a composite CRC32",
    "list": "by the digest list",
    "signature": "by a third party's signature",
    "apart": "SHA-256, then --verify off",
    "window": "modelstage, window of a sixth",
    "cached": "modelstage, from the node cache",
    "each": "each for itself",
    "shared": "sharing one read",
    "eight-each": "eight ranks, each for itself",
    "eight-shared": "eight ranks, sharing",
    "four-each": "four loads without a cache",
    "four-filling": "four loads on an empty cache",
    "uncached": "without a cache",
    "filling": "filling the cache",
    "full": "from the cache",
    "data": "modelstage, data parallel",
    "distributed": "modelstage, tensor parallel and distributed",
    "pipeline": "modelstage, pipeline parallel",
    "stock-data": "stock, data parallel",
    "stock-pipeline": "stock, pipeline parallel",
}
