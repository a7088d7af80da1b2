"""Measures the streamer on the user's store: with many settings for `bench`, and one read for `check`.

Each stream runs in a child process, which has its own settings and can be ended whatever the streamer does.
"""

import asyncio
import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.staged import Manifest, ShardRead
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import check_without_staging, resolve_model
from modelstage.status.logs import is_terminal
from modelstage.status.progress import Progress
from modelstage.status.progress_bar import Bar, progress_bar
from modelstage.status.records import Failure, read_records
from modelstage.status.summary import summarise
from modelstage.stores.factory import store_class
from modelstage.stores.sources import parse_source
from modelstage.system.sizes import MIB, format_size
from modelstage_vllm import compat
from modelstage_vllm.streaming.spans import spans_of
from modelstage_vllm.streaming.stalls import MIN_RATE
from modelstage_vllm.streaming.tuning import Host, Tuning, span_limit, tune

_IMPORT_SECONDS = 60.0  # For torch, from a cold disk.
_WORTH_A_CHANGE = 1.05  # Less is noise.
_MAX_CLIENTS = 128


@dataclass(frozen=True, kw_only=True)
class StreamJob:
    """What the child is to stream, and where to."""

    manifest: Manifest
    reads: list[ShardRead]
    timeout: float
    device: str = "cpu"
    device_ring: bool = False
    hashed: bool = False
    state_dir: str | None = None
    """Where it records its progress, for the bar."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What the child reports."""

    seconds: float = 0.0
    peak_bytes: int = 0
    """Resident memory above what the process had before the stream."""
    sha256: str = ""
    failure: Failure | None = None


async def measure_stream(job: StreamJob, environment: Mapping[str, str] | None = None) -> Measurement:
    size = sum(tensor.size for read in job.reads for tensor in read.tensors)
    allowed = _IMPORT_SECONDS + job.timeout + size / MIN_RATE
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "modelstage_vllm.bench.worker"),
        env={**os.environ, **(environment or {})},
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    )
    try:
        out, err = await asyncio.wait_for(child.communicate(msgspec.json.encode(job)), allowed)
        outcome = msgspec.json.decode(out.splitlines()[-1], type=Measurement)
    except TimeoutError:
        raise _failed(job, f"did not finish in {allowed:.0f} s") from None
    except (IndexError, ValueError):
        last = err.decode(errors="replace").strip().rpartition("\n")[2]
        raise _failed(job, f"exited with code {child.returncode} ({last})") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if outcome.failure:
        raise outcome.failure.error
    return outcome


async def streamer_read(manifest: Manifest, read: ShardRead, timeout: float) -> str | None:
    """For `check`: the digest of what the streamer's own client reads, or None if it is not installed."""
    if not all(map(compat.is_installed, compat.STREAMER)):
        return None
    job = StreamJob(manifest=manifest, reads=[read], timeout=timeout, hashed=True)
    return (await measure_stream(job)).sha256


def _failed(job: StreamJob, how: str) -> ModelstageError:
    return ModelstageError(
        Reason.STREAM_FAILED,
        f"The streamer, reading {job.manifest.source}, {how}.",
        "Check that torch and the streamer import here, and any RUNAI_STREAMER_ variables.",
    )


async def bench(src: str, options: Options, *, device: str, sample: int) -> None:
    compat.require(*compat.STREAMER)
    job, latency = await _plan(src, options, device, sample)
    sizes = [span.size for span in spans_of(job.reads, span_limit())]
    largest, total = max(sizes), sum(sizes)
    host, variable = Host.here(1), store_class(job.manifest.location).in_flight_variable
    default = tune(host, variable, latency=latency, largest=largest, total=total)
    print(f"{format_size(total)} to {device}; {host.cores} cores, {latency * 1000:.1f} ms to first byte\n")
    # Unmeasured, so that the store's cache favours no row.
    await _trial("warming up", job, default.environment(variable))
    print(
        f"{'clients':>7} {'in flight':>10} {'ring':>10} {'seconds':>8} {'MB/s':>8} {'memory':>10}", flush=True
    )
    seconds: dict[Tuning, float] = {}

    async def measure(tuning: Tuning, note: str = "", *, device_ring: bool = False) -> float:
        outcome = await _trial(
            f"trial {len(seconds) + 1}",
            dataclasses.replace(job, device_ring=device_ring),
            tuning.environment(variable),
        )
        print(
            f"{tuning.clients:>7} {tuning.in_flight_mib:>6} MiB "
            f"{format_size(tuning.ring_bytes(largest, total)):>10} {outcome.seconds:>8.2f} "
            f"{total / outcome.seconds / 1e6:>8.0f} {format_size(outcome.peak_bytes):>10}{note}",
            flush=True,
        )
        return outcome.seconds

    def fits(tuning: Tuning) -> bool:
        sane = min(1, default.clients) <= tuning.clients <= _MAX_CLIENTS and largest <= tuning.ring
        sane = sane and tuning.in_flight_mib * MIB >= tuning.request_bytes
        useful = tuning.ring == default.ring or tuning.ring < 2 * total
        return (
            sane
            and useful
            and tuning not in seconds
            and tuning.peak_memory(largest, total) <= host.memory // 2
        )

    best = default
    seconds[best] = await measure(best, "  (default)")
    # One setting at a time: double it while that helps, and halve it while that does.
    for field in ("clients", "in_flight_mib", "ring") if variable else ("ring",):
        for factor in (2, 0.5):
            while fits(step := dataclasses.replace(best, **{field: int(getattr(best, field) * factor)})):
                seconds[step] = await measure(step)
                if seconds[step] * _WORTH_A_CHANGE > seconds[best]:
                    break
                best = step
    settings = best.environment(variable)
    if (
        device != "cpu"
        and await measure(best, "  (device ring)", device_ring=True) * _WORTH_A_CHANGE < seconds[best]
    ):
        settings["MODELSTAGE_DEVICE_RING"] = "true"
    verdict = "The defaults are as fast as any" if settings == default.environment(variable) else "Fastest"
    print(f"\n{verdict}. To use these for one rank on such a node:\n")
    print("\n".join(f"export {name}={value}" for name, value in settings.items()))


async def _trial(name: str, job: StreamJob, environment: Mapping[str, str]) -> Measurement:
    if not is_terminal():
        return await measure_stream(job, environment)
    with tempfile.TemporaryDirectory(prefix="modelstage-bench-") as state_dir:

        def describe() -> Bar:
            bar = Bar.of_start(status := summarise(read_records(Path(state_dir))))
            return dataclasses.replace(bar or Bar(name, status.progress), label=name)

        async with progress_bar(describe):
            return await measure_stream(dataclasses.replace(job, state_dir=state_dir), environment)


async def _plan(src: str, options: Options, device: str, sample: int) -> tuple[StreamJob, float]:
    request = StageRequest.for_model(parse_source(src), options)
    async with request.open_store(Progress()) as store:
        model = await resolve_model(store, request)
        if request.policy.demands:
            await check_without_staging(store, model)
        reads = []
        for read in model.reads():
            taken = []
            for tensor in read.tensors:
                if sample > 0:
                    taken.append(tensor)
                    sample -= tensor.size
            reads += [ShardRead(read.shard, taken)] if taken else []
        if not reads:
            raise ModelstageError(
                Reason.WRONG_KIND, f"There is nothing to stream from {request.source}.", "Name a whole model."
            )
        latency = (await store.probe(reads[0].shard.stored)).seconds
    job = StreamJob(manifest=model.manifest({}), reads=reads, timeout=options.timeout, device=device)
    return job, latency
