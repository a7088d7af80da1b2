"""The state directory: one small JSON record for each process of the pod, each written only by its owner."""

import contextlib
import time
from pathlib import Path

import msgspec

from modelstage.errors import ErrorFacts, ModelstageError, Reason

FETCHER = "fetcher"
SERVER = "server"
API = "api"
_SUFFIX = ".progress.json"
_MAX_RECORD_BYTES = 1 << 20


class Failure(msgspec.Struct):
    """A ModelstageError on its way to another process. Unless it is `final`, it was retried."""

    reason: str
    problem: str
    remedy: str
    at: float
    final: bool
    facts: ErrorFacts = {}

    @classmethod
    def of(cls, error: ModelstageError, *, final: bool = True) -> "Failure":
        return cls(error.reason.slug, error.problem, error.remedy, time.time(), final, error.facts)

    @property
    def error(self) -> ModelstageError:
        reason = Reason.__members__.get(self.reason.upper(), Reason.INTERNAL_ERROR)
        return ModelstageError(reason, self.problem, self.remedy, **self.facts)


class Load(msgspec.Struct):
    """One rank's weights. A draft model or a reload adds to the same counts."""

    rank: str
    local_ranks: int
    expected_bytes: int = 0
    loaded_bytes: int = 0
    head_start_bytes: int = 0
    seconds: float = 0.0
    active: bool = False
    position: tuple[str, int] | None = None
    """The key and offset up to which this rank needs nothing more."""


class Record(msgspec.Struct):
    """What one process has done. Only its `Progress` writes it, and other releases may read it."""

    updated: float = 0.0
    phases: dict[str, float] = {}
    """When each phase began."""
    models: dict[str, str] = {}
    """Revisions by source."""
    staged: bool = False
    fetch_bytes: int = 0
    head_start_bytes: int = 0
    wants_head_start: bool = True
    warm_cache: str | None = None
    retries: dict[str, int] = {}
    errors: dict[str, int] = {}
    failure: Failure | None = None
    load: Load | None = None
    boot_steps: dict[str, float] = {}
    """When each step of the `booting` phase began."""
    boot_method: str | None = None
    """For an engine or a worker: fork or spawn."""
    boot_blame: str | None = None
    """What this process knows to be the cause of a failed boot: fork or settings."""
    boot_fallbacks: int = 0


def record_path(state_dir: Path, name: str) -> Path:
    return state_dir / f"{name}{_SUFFIX}"


def read_records(state_dir: Path | None) -> dict[str, Record]:
    """Whatever can be read. Progress must never be the reason that a start fails."""
    records = {}
    with contextlib.suppress(OSError):
        for path in sorted(state_dir.glob(f"*{_SUFFIX}")) if state_dir else ():
            with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
                record = msgspec.json.decode(file.read(_MAX_RECORD_BYTES), type=Record)
                records[path.name.removesuffix(_SUFFIX)] = record
    return records
