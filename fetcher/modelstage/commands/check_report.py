"""What `modelstage check` found, as text and as JSON."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from modelstage.errors import ModelstageError
from modelstage.system.redaction import safe_text
from modelstage.system.sizes import format_size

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
