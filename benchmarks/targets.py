"""The figures that the project aims for, each a ratio of medians."""

from dataclasses import dataclass

from benchmarks.loads import READS
from benchmarks.scenarios import CAP


@dataclass(frozen=True)
class Target:
    """`subject` is SCENARIO/CONTENDER. `peer` is another, or a fixed amount of `figure`."""

    measure: str
    subject: str
    peer: str | float
    limit: float
    figure: str = "seconds"

    def is_met(self, ratio: float) -> bool:
        return ratio >= self.limit if self.higher_is_better else ratio <= self.limit

    @property
    def higher_is_better(self) -> bool:
        return self.figure.endswith("_per_second")


MEMORY, RATE, DECODING = "memory_bytes", "bytes_per_second", "tokens_per_second"
START, STOCK = "start-loopback/defaults", "start-loopback/stock"
TRANSFER_SECONDS = 1_497_444_352 / CAP
CPU, EIGHT = "cpu_seconds", "load-eight/eight"
UNVERIFIED = "verify-stream/off"
PUSH = "push-loopback/modelstage"

TARGETS = (
    Target("First token, capped link, everything on", "start-capped/everything", "start-capped/stock", 0.60),
    Target("First token, capped link, defaults", "start-capped/defaults", "start-capped/stock", 0.75),
    Target("First token, compiled, warm cache", "start-compiled/everything", "start-compiled/stock", 0.35),
    Target("First token, loopback, defaults", START, STOCK, 0.30),
    Target(
        "First token, capped link, to the transfer alone", "start-capped/defaults", TRANSFER_SECONDS, 1.25
    ),
    Target("Decoding after the start", "decode/defaults", "decode/spawn", 0.97, DECODING),
    Target("Memory of all processes while serving", START, STOCK, 0.95, MEMORY),
    Target("Eight ranks", EIGHT, "load-eight/streamers", 0.20),
    Target("Eight ranks", EIGHT, "load-eight/distributed", 0.50),
    Target("Eight ranks, CPU time over HTTP", EIGHT, "load-eight/streamer", 1.20, CPU),
    Target("Eight ranks, CPU time over TLS", "load-tls/eight", "load-tls/streamer", 1.20, CPU),
    Target("One rank", "load-one/one", "load-one/streamer", 0.75),
    Target("100,000 tensors, one rank", "load-many-one/one", "load-many-one/streamer", 0.45),
    Target("100,000 tensors, eight ranks", "load-many-eight/eight", "load-many-eight/streamers", 0.30),
    Target("Eight ranks from the node cache", "load-cache/eight", "load-cache/one", 1.50),
    Target("An engine's load, two tensor ranks", "load-engine/demanding", "load-engine/limited-stock", 0.50),
    Target(
        "Reader and window at ten times the size", "load-memory/tenfold", "load-memory/usual", 1.05, MEMORY
    ),
    Target("Stream, share of the cap at 20 ms", "stream-capped/modelstage", CAP, 0.90, RATE),
    Target("Stream, share of the cap at 100 ms", "stream-distant/modelstage", CAP, 0.90, RATE),
    Target("`fetch` of SmolLM2", "fetch-smollm2/modelstage", "fetch-smollm2/kserve", 1.00),
    Target("`fetch` of SmolLM2, memory", "fetch-smollm2/modelstage", 150e6, 1.00, MEMORY),
    Target("`fetch` of 300,000 tensors", "fetch-many/500-shards", "fetch-many/50-shards", 10.0),
    Target("`fetch` of 300,000 tensors, memory", "fetch-many/500-shards", 512e6, 1.00, MEMORY),
    Target("Stream verified by CRC", "verify-stream/crc", UNVERIFIED, 1.10),
    Target("Stream verified by a composite CRC", "verify-stream/composite", UNVERIFIED, 1.10),
    Target("Stream verified by the digest list", "verify-stream/list", UNVERIFIED, 1.20),
    Target("Stream under a third party's signature", "verify-stream/signature", "verify-stream/apart", 1.00),
    Target("First token, verified by the digest list", "verify-start/list", "verify-start/off", 1.05),
    Target("Stream's extra memory, verified by CRC", "verify-stream/crc", UNVERIFIED, 1.20, MEMORY),
    Target("Stream's extra memory, verified by the list", "verify-stream/list", UNVERIFIED, 1.20, MEMORY),
    Target("`push` of a folder", PUSH, "push-loopback/s5cmd-up", 1.50),
    Target("`push` of a folder, memory", PUSH, 512e6, 1.00, MEMORY),
    Target("`push`'s memory at ten times the size", "push-tenfold/modelstage", PUSH, 1.20, MEMORY),
    Target("Read by two tensor ranks", "start-ranks/window", 1.0, 1.10, READS),
    Target("Read by two data ranks", "ranks/data", 1.0, 1.10, READS),
    Target("Read by two pipeline stages", "ranks/pipeline", 1.0, 1.10, READS),
    Target("Read by eight ranks, stream alone", EIGHT, 1.0, 1.10, READS),
    Target("Read by eight ranks from the node cache", "load-cache/eight", 1.0, 0.01, READS),
    Target("Read with a draft inside the checkpoint", "draft/defaults", 1.0, 1.10, READS),
    Target("First token, two tensor ranks, capped link", "start-ranks/window", "start-ranks/stock", 0.45),
    Target("The same from the node cache", "start-ranks/cached", "start-ranks/stock", 0.25),
    Target("Read by a start from the node cache", "start-ranks/cached", 1.0, 0.01, READS),
    Target("Filling the cache, capped link", "cache-capped/filling", "cache-capped/uncached", 1.05),
    Target("`prefetch`", "prefetch-loopback/modelstage", "prefetch-loopback/s5cmd-down", 1.25),
    Target(
        "The same at five times the size",
        "prefetch-fivefold/modelstage",
        "prefetch-fivefold/s5cmd-down",
        1.25,
    ),
)
