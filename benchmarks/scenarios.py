"""What is measured: which contenders meet on which link."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks import fetches, prefetches, pushes
from benchmarks.counting import counted
from benchmarks.decoding import after_boot
from benchmarks.drafts import with_draft
from benchmarks.first_token import Starts
from benchmarks.gpu_boot import until_cuda
from benchmarks.lab import Contender
from benchmarks.loads import Load
from benchmarks.ranks import two_ranks
from benchmarks.sealed_models import many_tensors, tenfold
from benchmarks.verification import hashed_then_streamed, verified

CAP = 50e6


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
    sendfile: Literal["http", "https"] | None = None
    """It reads from the folder store, where the link is no limit."""


eager, compiled = Starts(eager=True), Starts(eager=False)
two = Starts(eager=True, ranks=2)
llama = Load(model=None)
# As on a CPU with many cores: each worker has several OpenMP threads to pin.
bound = Starts(eager=True, env={"VLLM_CPU_OMP_THREADS_BIND": "0-1"})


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
    "load-one": Scenario(
        "One rank, four layers of Llama-70B", {"streamer": Load("streamer"), "one": Load()}, sendfile="http"
    ),
    "load-eight": Scenario(
        "Eight ranks, four layers of Llama-70B",
        {
            "streamers": Load("streamer", 8),
            "distributed": Load("distributed", 8),
            "streamer": Load("streamer"),
            "eight": Load(ranks=8),
        },
        sendfile="http",
    ),
    "load-tls": Scenario(
        "Four layers of Llama-70B over TLS",
        {"streamer": Load("streamer"), "eight": Load(ranks=8)},
        sendfile="https",
    ),
    "load-many-one": Scenario(
        "One rank, 100,000 tensors of 8 KiB",
        {"streamer": Load("streamer", 1, many_tensors), "one": Load(model=many_tensors)},
        sendfile="http",
    ),
    "load-many-eight": Scenario(
        "Eight ranks, 100,000 tensors of 8 KiB",
        {"streamers": Load("streamer", 8, many_tensors), "eight": Load(ranks=8, model=many_tensors)},
        sendfile="http",
    ),
    "load-cache": Scenario(
        "Four layers of Llama-70B from the node cache",
        {"one": Load(cache="full"), "eight": Load(ranks=8, cache="full")},
        sendfile="http",
    ),
    "load-engine": Scenario(
        "The load of an engine with two tensor ranks, four layers of Llama-70B",
        {"limited-stock": partial(two.load_alone, stock=True), "demanding": two.load_alone},
        sendfile="http",
    ),
    "load-memory": Scenario(
        "The reader and the window, eight ranks",
        {
            "usual": Load(ranks=8, watch_memory=True),
            "tenfold": Load(ranks=8, model=tenfold, watch_memory=True),
        },
        sendfile="http",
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
    "stream-capped": Scenario("Stream alone, 50 MB/s and 20 ms", {"modelstage": llama}, CAP, 0.02),
    "stream-distant": Scenario("Stream alone, 50 MB/s and 100 ms", {"modelstage": llama}, CAP, 0.1),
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
    "cache-capped": Scenario(
        "Node cache, stream alone, 50 MB/s and 20 ms",
        {"uncached": llama, "filling": Load(model=None, cache="empty")},
        CAP,
        0.02,
    ),
    # Last, because its 15 GB push everything else out of the page cache.
    "push-tenfold": Scenario(
        "`push` of a folder, loopback, ten times the size", {"modelstage": pushes.modelstage_tenfold}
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
    "everything": "modelstage, everything on",
    "streamer": "one stock streamer",
    "streamers": "eight stock streamers, limited to 1 GiB each if memory is short",
    "distributed": "stock distributed on gloo, limited to 4 GiB if memory is short",
    "limited-stock": "stock vllm serve s3://, limited to 1 GiB a rank if memory is short",
    "one": "modelstage, one rank, verified",
    "eight": "modelstage, eight ranks, verified",
    "demanding": "modelstage, --verify require",
    "usual": "four layers",
    "tenfold": "forty layers",
    "kserve": "kserve-storage, skipping weights",
    "off": "--verify off",
    "crc": "by the store's CRC64NVME",
    "composite": "by a composite CRC32",
    "list": "by the digest list",
    "signature": "by a third party's signature",
    "apart": "SHA-256, then --verify off",
    "window": "modelstage, window of a sixth",
    "cached": "modelstage, from the node cache",
    "uncached": "without a cache",
    "filling": "filling the cache",
    "data": "modelstage, data parallel",
    "pipeline": "modelstage, pipeline parallel",
    "stock-data": "stock, data parallel",
    "stock-pipeline": "stock, pipeline parallel",
}
