"""`modelstage check`: everything that `fetch` would verify, step by step, as a report. It writes nothing."""

import contextlib
import dataclasses
import importlib.util
import json
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.integrity.checks import CRCS
from modelstage.model.headers import Tensor
from modelstage.model.layout import Layout
from modelstage.model.paths import EVIDENCE_FILES, SIGNATURE
from modelstage.options import Options
from modelstage.pieces.layout import ranges_of
from modelstage.staged import Manifest, ShardRead
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import ResolvedModel, check_without_staging, resolve_model
from modelstage.status.progress import Progress
from modelstage.status.records import NO_CHECK, Verified
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.stores.sources import parse_source
from modelstage.streaming.line import Line
from modelstage.streaming.messages import Join
from modelstage.streaming.plan import Plan
from modelstage.system.redaction import safe_text
from modelstage.system.sizes import MIB, format_size
from modelstage.system.tasks import in_thread

STEPS = (
    "settings",
    "dns",
    "connection",
    "tls",
    "credentials",
    "listing",
    "layout",
    "headers",
    "files",
    "ranged read",
    "streamer",
)
_MOST_LINES = 30
_STREAMER = ("runai_model_streamer", "runai_model_streamer_s3")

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
_OF_EVIDENCE = (Reason.DIGEST_MISMATCH, Reason.DIGEST_LIST_STALE, Reason.FILE_UNSIGNED)


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """The `model` member of the JSON report."""

    kind: str
    revision: str
    digest: str | None
    weight_bytes: int
    tensors: int
    bytes_by_dtype: dict[str, int]
    largest_tensor: dict[str, Any] | None
    streamed: dict[str, int]
    staged: dict[str, int]
    skipped: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class EvidenceSummary:
    """The `evidence` member of the JSON report. Each mapping has bytes by the check that verifies them."""

    signer: str | None
    unchecked_signature: bool
    weights: dict[str, int]
    """What a load would have. No weight has been read."""
    files: dict[str, int]

    def lines(self) -> list[str]:
        def listed(sizes: dict[str, int]) -> str:
            return ", ".join(f"{check} ({format_size(size)})" for check, size in sorted(sizes.items()))

        signer = self.signer or ("not checked; pass --signed-by" if self.unchecked_signature else "none")
        weights = [f"weights: {listed(self.weights)}"] if self.weights else []
        evidence = "; ".join([*weights, f"small files: {listed(self.files)}"])
        return [f"Signer          {signer}", f"Evidence        {evidence}"]


@dataclass
class Report:
    """Filled in as the steps run. A failure is charged to `next_step`."""

    source: str | None = None
    model: ModelSummary | None = None
    evidence: EvidenceSummary | None = None
    warnings: list[str] = field(default_factory=list)
    error: ModelstageError | None = None
    next_step: str = STEPS[0]
    _steps: dict[str, tuple[str, str]] = field(default_factory=lambda: dict.fromkeys(STEPS, ("not run", "")))

    def passed(self, step: str, detail: str, result: str = "ok") -> None:
        self._steps[step] = result, detail
        self.next_step = STEPS[min(STEPS.index(step) + 1, len(STEPS) - 1)]

    def skipped(self, step: str, why: str) -> None:
        self.passed(step, why, "skipped")

    def failed(self, error: ModelstageError) -> None:
        self._steps[self.next_step] = "failed", error.reason.slug
        self.error = error

    def as_json(self) -> str:
        error = self.error and {
            "reason": self.error.reason.slug,
            "exit_code": self.error.reason.exit_code,
            "problem": self.error.problem,
            "remedy": self.error.remedy,
            **self.error.facts,
        }
        body = {
            "ok": self.error is None,
            "source": self.source,
            "steps": [
                {"step": s, "result": result, "detail": detail} for s, (result, detail) in self._steps.items()
            ],
            "error": error,
            "model": self.model and dataclasses.asdict(self.model),
            "evidence": self.evidence and dataclasses.asdict(self.evidence),
            "warnings": self.warnings,
        }
        return json.dumps(body, indent=2)

    def as_text(self) -> str:
        lines = [
            f"{result:<8} {step:<12} {detail}".rstrip() for step, (result, detail) in self._steps.items()
        ]
        if model := self.model:
            dtypes = ", ".join(f"{dtype} {format_size(size)}" for dtype, size in model.bytes_by_dtype.items())
            lines += ["", f"Revision        {model.revision}"]
            lines.append(f"Digest          {model.digest or 'unknown; `modelstage seal` adds a digest list'}")
            lines += self.evidence.lines() if self.evidence else []
            if largest := model.largest_tensor:
                lines.append(
                    f"Weights         {format_size(model.weight_bytes)} in {model.tensors} tensors ({dtypes})"
                )
                lines.append(f"Largest tensor  {largest['name']}, {format_size(largest['bytes'])}")
            lines += _section("Streamed", {path: format_size(size) for path, size in model.streamed.items()})
            lines += _section("Staged", {path: format_size(size) for path, size in model.staged.items()})
            lines += _section("Skipped", model.skipped)
        lines += ["", *(f"Warning: {warning}" for warning in self.warnings)]
        if self.error:
            lines += [f"{self.error.reason.slug}: {self.error.problem}", f"To fix: {self.error.remedy}"]
        elif self.warnings:
            lines.append(f"{self.source} can be staged, but read the warnings before you serve it.")
        else:
            lines.append(f"{self.source} can be loaded.")
        return "\n".join(map(safe_text, lines))


def _section(title: str, notes: dict[str, str]) -> list[str]:
    lines = [f"  {path}  ({note})" for path, note in notes.items()]
    rest = [f"  and {len(lines) - _MOST_LINES} more; --json lists all"] if len(lines) > _MOST_LINES else []
    return ["", title, *lines[:_MOST_LINES], *rest] if lines else []


async def check(text: str, given: dict[str, Any]) -> Report:
    report = Report()
    try:
        request = StageRequest.for_model(parse_source(text), Options.read(given))
        report.source = str(request.source)
        report.passed("settings", f"endpoint {request.connection.url}" if request.connection else "a folder")
        async with request.open_store(Progress()) as store:
            model = await _resolve(report, store, request)
            await _check_files(report, store, model)
            await _check_reads(report, store, model)
    except Exception as error:
        report.failed(as_failure(error))
    return report


async def _resolve(report: Report, store: Store, request: StageRequest) -> ResolvedModel:
    def on_listed() -> None:
        _pass_network(report, store, until="listing")
        found = store.connection
        report.passed("listing", f"region {found.region}, {found.addressing} addressing" if found else "")

    def on_layout(layout: Layout, folder: Location) -> None:
        report.passed("layout", f"{layout.kind} in {folder}")

    try:
        model = await resolve_model(store, request, on_listed=on_listed, on_layout=on_layout)
    except Exception as error:
        failure, connection = as_failure(error), store.connection
        if report.next_step == "dns":  # The listing failed.
            step = _STEP_OF.get(failure.reason, "listing") if connection else "listing"
            if connection and not (store.credential_source or connection.anonymous) and step != "settings":
                step = "credentials"  # They are resolved before the store is contacted at all.
            else:
                _pass_network(report, store, until=step)
            report.next_step = step
        elif failure.facts.get("path") in EVIDENCE_FILES or failure.reason in _OF_EVIDENCE:
            report.next_step = "files"
        raise
    report.model = _summarise(model)
    report.warnings = list(model.plan.warnings)
    report.passed("headers", f"{len(model.plan.shards)} shards, {report.model.tensors} tensors")
    return model


def _pass_network(report: Report, store: Store, *, until: str) -> None:
    for step in STEPS[1 : STEPS.index(until)]:
        if store.connection is None:
            report.skipped(step, "not for a folder")
        elif step == "tls" and not store.connection.tls:
            report.skipped(step, "plain HTTP")
        elif step == "credentials":
            report.passed(step, f"from {store.credential_source}" if store.credential_source else "anonymous")
        else:
            report.passed(step, "")


async def _check_files(report: Report, store: Store, model: ResolvedModel) -> None:
    report.warnings += await check_without_staging(store, model)
    plan, verifier = model.plan, model.verifier
    weights, files = Verified(model.revisions[0]), Verified(model.revisions[0])
    for path, method in (await verifier.shard_methods(plan)).items():
        shard = plan.shards[path]
        # A CRC needs the tensors that the index overrules too, and only a demand has them read.
        partly_read = shard.skip and method in (*CRCS, "sha256") and not model.request.policy.demands
        weights.add(NO_CHECK if partly_read else method, shard.stored.size - len(shard.header.raw))
    for path in plan.files.keys() - {*EVIDENCE_FILES}:
        files.add(verifier.methods.get(path, NO_CHECK), plan.files[path].size)
    report.evidence = EvidenceSummary(
        signer=verifier.evidence.signer,
        unchecked_signature=SIGNATURE in plan.files and not verifier.evidence.signer,
        weights=weights.bytes_by_check,
        files=files.bytes_by_check,
    )
    report.passed("files", f"{len(plan.files)} to stage")


async def _check_reads(report: Report, store: Store, model: ResolvedModel) -> None:
    found = next(((read.shard, t) for read in model.reads() for t in reversed(read.tensors) if t.size), None)
    if found is None:
        report.skipped("ranged read", "nothing here is streamed")
        report.skipped("streamer", "nothing here is streamed")
        return
    shard, tensor = found
    size = min(tensor.size, MIB)
    data = await store.read(shard.stored, tensor.offset, tensor.offset + size)
    report.passed("ranged read", f"{size} bytes of {shard.key}")
    sample = ShardRead(shard, [Tensor(tensor.name, "U8", (size,), tensor.offset, size)])
    if not all(map(importlib.util.find_spec, _STREAMER)):
        report.skipped("streamer", "not installed here")
    elif await in_thread(lambda: _streamed(model.manifest({}), sample, model.request.timeout)) == data:
        report.passed("streamer", "its own client read the same bytes")
    else:
        raise ModelstageError(
            Reason.STREAM_FAILED,
            f"The streamer read other bytes from {store.describe(shard.key)} than modelstage did.",
            "Check for a cache or proxy in front of the store.",
        )


def _streamed(manifest: Manifest, sample: ShardRead, timeout: float) -> bytes:
    """As a load would get it."""
    plan = Plan.for_sample(manifest, [sample], timeout)
    join = Join("0", 1, {sample.shard.key: ranges_of(sample.tensors)})
    with contextlib.closing(Line(None, join, manifest, lambda: plan, timeout, Progress())) as line:
        return b"".join(os.pread(line.window, p.end - p.offset, p.address) for p in line.pieces())


def _summarise(model: ResolvedModel) -> ModelSummary:
    plan = model.plan
    headers = [shard.header for shard in plan.main_shards.values()]
    dtypes = sum((header.bytes_by_dtype for header in headers), Counter[str]())
    largest = max((h.largest for h in headers if h.largest), key=lambda tensor: tensor.size, default=None)
    return ModelSummary(
        kind=plan.kind,
        revision=model.revisions[0],
        digest=model.digest,
        weight_bytes=dtypes.total(),
        tensors=sum(len(header.names) for header in headers),
        bytes_by_dtype=dict(dtypes.most_common()),
        largest_tensor={"name": largest.name, "bytes": largest.size} if largest else None,
        streamed={path: shard.stored.size for path, shard in plan.shards.items()},
        staged={path: stored.size for path, stored in plan.files.items()},
        skipped=plan.skipped,
    )
