"""`modelstage check`: everything that `fetch` would verify, step by step, writing nothing."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from modelstage.commands.check_report import STEPS, ModelSummary, Report
from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.manifest import Manifest
from modelstage.model import limits
from modelstage.model.headers import header_length
from modelstage.model.plan import Plan
from modelstage.model.small_files import bytes_to_check, check_small_files
from modelstage.options import Options
from modelstage.staged import ShardRead, shard_read
from modelstage.staging.resolve import StageRequest, Survey
from modelstage.status.progress import Progress
from modelstage.stores.s3.settings import resolve_connection
from modelstage.stores.s3.store import Store
from modelstage.stores.s3.uri import parse_source
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel

StreamerRead = Callable[[Manifest, ShardRead, float], Awaitable[str | None]]
"""Reads through the streamer and returns the SHA-256 of what came; None if it is not installed."""

# One request walks the first steps at once, so its failure says how far it got.
_STEP_OF = {
    Reason.BAD_SETTING: "settings",
    Reason.DNS_FAILED: "dns",
    Reason.STORE_UNREACHABLE: "connection",
    Reason.STORE_STALLED: "connection",
    Reason.SCHEME_MISMATCH: "tls",
    Reason.TLS_UNTRUSTED: "tls",
    Reason.CREDENTIALS_MISSING: "credentials",
    Reason.CREDENTIALS_REJECTED: "credentials",
    Reason.CLOCK_SKEWED: "credentials",
    Reason.SIGNATURE_UNSUPPORTED: "credentials",
}


async def check(text: str, given: dict[str, Any], streamer_read: StreamerRead) -> Report:
    report = Report()
    with contextlib.suppress(ModelstageError):  # It is in the report.
        with _step(report, "settings"):
            options = Options.read(given)
            request = StageRequest.of(parse_source(text), options)
            connection = resolve_connection(options)
            report.source = str(request.source)
            report.passed("settings", f"endpoint {connection.url}")
        async with Store(connection, request.source.bucket, options.timeout, Progress()) as store:
            survey = Survey(store, request)
            await _reach(report, store, survey)
            plan = await _judge(report, store, survey)
            await _read(report, store, survey.manifest(plan, {}), plan, streamer_read)
    return report


async def _reach(report: Report, store: Store, survey: Survey) -> None:
    try:
        await survey.list()
    except Exception as error:
        failure = as_failure(error)
        step = _STEP_OF.get(failure.reason, "listing")
        if store.credentials is None and not store.connection.anonymous and step != "settings":
            step = "credentials"  # They are resolved before the store is contacted at all.
        else:
            _pass_network(report, store, until=step)
        report.failed(step, failure)
        raise failure from None
    _pass_network(report, store, until="listing")
    report.passed("listing", f"region {store.connection.region}, {store.connection.addressing} addressing")


def _pass_network(report: Report, store: Store, *, until: str) -> None:
    for step in STEPS[1 : STEPS.index(until)]:
        if step == "tls" and not store.connection.tls:
            report.skipped(step, "plain HTTP")
        elif step == "credentials":
            report.passed(step, f"from {store.credentials.origin}" if store.credentials else "anonymous")
        else:
            report.passed(step, "")


async def _judge(report: Report, store: Store, survey: Survey) -> Plan:
    with _step(report, "layout"):
        layout = await survey.choose()
        report.passed("layout", f"{layout.kind} in {survey.folder}")
    with _step(report, "headers"):
        plan = await survey.plan()
        report.model = _summarise(plan)
        report.warnings = list(plan.warnings)
        report.passed("headers", f"{len(plan.shards)} shards, {report.model.tensors} tensors")
    with _step(report, "files"):
        starts: dict[str, bytes] = {}
        header_bytes = 0

        async def read_start(path: str) -> None:
            nonlocal header_bytes
            stored = plan.files[path]
            starts[path] = await store.read(stored, 0, bytes_to_check(plan, path))
            if path.endswith(".safetensors"):
                length = header_length(starts[path], stored.size, path)
                header_bytes += length
                limits.check(header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in auxiliary weights")
                starts[path] += await store.read(stored, len(starts[path]), length)

        with survey.in_context():
            await gather_or_cancel(map(read_start, plan.files))
            await survey.confirm()
            report.warnings += check_small_files(plan, lambda path, count: starts[path][:count])
        report.passed("files", f"{len(plan.files)} to stage")
    return plan


async def _read(
    report: Report, store: Store, manifest: Manifest, plan: Plan, streamer_read: StreamerRead
) -> None:
    reads = (shard_read(path, manifest.shards[path], shard.header.raw) for path, shard in plan.shards.items())
    found = next(((read.shard, t) for read in reads for t in reversed(read.tensors) if t.size), None)
    if found is None:
        report.skipped("ranged read", "nothing here is streamed")
        report.skipped("streamer", "nothing here is streamed")
        return
    shard, tensor = found
    size = min(tensor.size, MIB)
    with _step(report, "ranged read"):
        data = await store.read(shard.stored, tensor.offset, tensor.offset + size)
        report.passed("ranged read", f"{size} bytes of {shard.key}")
    with _step(report, "streamer"):
        sample = ShardRead(shard, [tensor._replace(dtype="U8", shape=(size,), size=size)])
        digest = await streamer_read(manifest, sample, store.timeout)
        if digest is None:
            report.skipped("streamer", "not installed here")
        elif digest == hashlib.sha256(data).hexdigest():
            report.passed("streamer", "its own client read the same bytes")
        else:
            raise ModelstageError(
                Reason.STREAM_FAILED,
                f"The streamer read other bytes from {store.uri(shard.key)} than the S3 client did.",
                "Check for a cache or proxy in front of the store.",
            )


@contextlib.contextmanager
def _step(report: Report, step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report.failed(step, as_failure(error))
        raise as_failure(error) from None


def _summarise(plan: Plan) -> ModelSummary:
    headers = [shard.header for shard in plan.shards.values() if not shard.side]
    dtypes = sum((header.bytes_by_dtype for header in headers), Counter[str]())
    largest = max((h.largest for h in headers if h.largest), key=lambda tensor: tensor.size, default=None)
    return ModelSummary(
        kind=plan.kind,
        revision=plan.revision,
        weight_bytes=dtypes.total(),
        tensors=sum(len(header.names) for header in headers),
        bytes_by_dtype=dict(dtypes.most_common()),
        largest_tensor={"name": largest.name, "bytes": largest.size} if largest else None,
        streamed={path: shard.stored.size for path, shard in plan.shards.items()},
        staged={path: stored.size for path, stored in plan.files.items()},
        skipped=plan.skipped,
    )
