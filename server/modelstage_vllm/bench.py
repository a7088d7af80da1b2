"""`modelstage bench`: measures a reader on the user's store, with one setting changed at a time."""

import contextlib
import dataclasses
import time

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.pieces.layout import LARGEST_PIECE, ranges_of
from modelstage.staged import Manifest, ShardRead
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import check_without_staging, resolve_model
from modelstage.status.progress import Progress
from modelstage.status.progress_bar import Bar, progress_bar
from modelstage.status.summary import summarise
from modelstage.stores.sources import parse_source
from modelstage.streaming.line import Line
from modelstage.streaming.messages import Join
from modelstage.streaming.plan import Plan
from modelstage.streaming.tuning import WINDOW, Host, Tuning
from modelstage.system.sizes import MIB, format_size
from modelstage.system.tasks import in_thread
from modelstage_vllm import compat

_WORTH_A_CHANGE = 1.05  # Less is noise.
_MOST_CLIENTS = 128


async def bench(src: str, options: Options, *, device: str, sample: int) -> None:
    compat.require("torch", *compat.STREAMER)
    from modelstage.streaming.tensors import Destination, tensors_from  # Late: torch takes seconds to import.

    destination = Destination.named(device)
    manifest, reads, latency = await _sample(src, options, sample)
    plan, host = Plan.for_sample(manifest, reads, options.timeout), Host.here()
    ranges = {read.shard.key: ranges_of(read.tensors) for read in reads}
    total = sum(tensor.size for read in reads for tensor in read.tensors)
    seconds: dict[Tuning, float] = {}

    def load(tuning: Tuning, progress: Progress) -> float:
        """From the moment that the reader has started, which `serve` hides in vLLM's boot."""
        tuned = dataclasses.replace(plan, tuning=tuning)
        line = Line(None, Join("0", 1, ranges), manifest, lambda: tuned, options.timeout, progress)
        with contextlib.closing(line), progress.loading("0", 1, total):
            line.open()
            began = time.monotonic()
            for _ in tensors_from(line, reads, progress, destination):
                pass
            return time.monotonic() - began

    async def trial(name: str, tuning: Tuning) -> float:
        def describe() -> Bar:
            bar = Bar.of_start(status := summarise(progress.all_records()))
            return dataclasses.replace(bar or Bar(name, status.progress), label=name)

        progress = Progress()
        async with progress_bar(describe):
            return await in_thread(lambda: load(tuning, progress))

    async def measure(tuning: Tuning, note: str = "") -> None:
        took = seconds[tuning] = await trial(f"trial {len(seconds) + 1}", tuning)
        sizes = f"{tuning.clients:>7} {format_size(tuning.in_flight):>10} {format_size(tuning.window):>10}"
        print(f"{sizes} {took:>8.2f} {total / took / 1e6:>8.0f}{note}", flush=True)

    def fits(tuning: Tuning) -> bool:
        return (
            tuning not in seconds
            and min(1, plan.tuning.clients) <= tuning.clients <= _MOST_CLIENTS
            and max(LARGEST_PIECE, tuning.clients * MIB) <= tuning.in_flight <= tuning.window
            and (tuning.window < 2 * total or tuning.window <= plan.tuning.window)
            and tuning.memory <= host.memory // 2
        )

    print(f"{format_size(total)} to {device}; {host.cores} cores, {latency * 1000:.1f} ms to first byte\n")
    await trial("warming up", best := plan.tuning)  # So that the store's cache favours no row.
    print(f"{'clients':>7} {'in flight':>10} {'window':>10} {'seconds':>8} {'MB/s':>8}", flush=True)
    await measure(best, "  (default)")
    # Double each while that helps, and halve it while that does. More in flight needs a larger window too.
    for names in (
        (("clients",), ("in_flight", "window"), ("window",)) if manifest.connection else [("window",)]
    ):
        for factor in (2, 0.5):
            while fits(
                step := dataclasses.replace(best, **{n: int(getattr(best, n) * factor) for n in names})
            ):
                await measure(step)
                if seconds[step] * _WORTH_A_CHANGE > seconds[best]:
                    break
                best = step
    verdict = "The defaults are as fast as any" if best == plan.tuning else "Fastest"
    print(f"\n{verdict}. To use these on such a node:\n")
    for name, value in {WINDOW: best.window, **best.variables(manifest.connection, latency)}.items():
        print(f"export {name}={value}")


async def _sample(src: str, options: Options, size: int) -> tuple[Manifest, list[ShardRead], float]:
    """The model's first tensors, and the store's latency."""
    request = StageRequest.for_model(parse_source(src), options)
    async with request.open_store(Progress()) as store:
        model = await resolve_model(store, request)
        if request.policy.demands:
            await check_without_staging(store, model)
        reads = []
        for read in model.reads():
            taken = []
            for tensor in read.tensors:
                if size > 0:
                    taken.append(tensor)
                    size -= tensor.size
            reads += [ShardRead(read.shard, taken)] if taken else []
        if not reads:
            raise ModelstageError(
                Reason.WRONG_KIND, f"There is nothing to stream from {request.source}.", "Name a whole model."
            )
        return model.manifest({}), reads, (await store.probe(reads[0].shard.stored)).seconds
