"""The state directory: one small JSON record for each process of the pod, each written only by its owner."""

import contextlib
import enum
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from modelstage.errors import ErrorFacts, ModelstageError, Reason
from modelstage.system.environment import variable
from modelstage.system.files import try_lock

FETCHER = "fetcher"
SERVER = "server"
API = "api"
NO_CHECK = "none"
STOPPED = "stopped"
START_PHASES = (
    "starting",
    "listing",
    "validating",
    "staging",
    "staged",
    "checking",
    "booting",
    "loading",
    "warming",
)
PHASES = (*START_PHASES, "serving", "draining", STOPPED)
FAILED = "failed"
_SUFFIX = ".progress.json"
_MAX_RECORD_BYTES = 1 << 20
_MAX_SECONDS = 1e11
MAX_COUNT = 1 << 60

# A record with a value outside these is damaged. Within them, no sum or quotient of ours overflows.
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=_MAX_SECONDS)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[\w.-]{1,64}\Z")]
Text = Annotated[str, msgspec.Meta(max_length=16_384)]


class Origin(enum.Enum):
    """Where a rank got bytes from."""

    STORE = "store"
    HEAD_START = "head_start"
    NEIGHBOUR = "neighbour"
    CACHE = "cache"


class Failure(msgspec.Struct):
    """A ModelstageError on its way to another process. Unless it is `final`, it was retried."""

    reason: Name
    problem: Text
    remedy: Text
    at: Seconds
    final: bool
    facts: ErrorFacts = {}

    @classmethod
    def of(cls, error: ModelstageError, *, final: bool = True) -> "Failure":
        return cls(error.reason.slug, error.problem, error.remedy, time.monotonic(), final, error.facts)

    @property
    def error(self) -> ModelstageError:
        return ModelstageError(Reason[self.reason.upper()], self.problem, self.remedy, **self.facts)


class Verified(msgspec.Struct):
    """What one process has proved of one model: of the weights that it streamed, or of the small files."""

    revision: Text
    digest: Text | None = None
    signer: Text | None = None
    bytes_by_check: dict[Name, Count] = {}
    """Those under `none` are unverified."""

    def add(self, check: str, count: int) -> None:
        self.bytes_by_check[check] = self.bytes_by_check.get(check, 0) + count

    @property
    def check(self) -> str:
        return "+".join(sorted(self.bytes_by_check.keys() - {NO_CHECK})) or NO_CHECK

    @property
    def unverified_bytes(self) -> int:
        return self.bytes_by_check.get(NO_CHECK, 0)

    @property
    def verified_bytes(self) -> int:
        return sum(self.bytes_by_check.values()) - self.unverified_bytes


class Stages(msgspec.Struct, frozen=True):
    """The pipeline stages that a node has, out of `size`. `partition` is VLLM_PP_LAYER_PARTITION."""

    size: Count
    local: tuple[Count, ...]
    partition: Text | None = None

    @classmethod
    def hinted(cls, hint: tuple[int, int] | None) -> "Stages | None":
        """From --pipeline-stage, for a fetcher that starts before the server can say."""
        return cls(hint[1], (hint[0],), variable("VLLM_PP_LAYER_PARTITION")) if hint else None


class Load(msgspec.Struct):
    """One rank's weights. A draft model or a reload adds to the same counts."""

    rank: Annotated[str, msgspec.Meta(max_length=64)]
    local_ranks: Count
    expected_bytes: Count = 0
    loaded_bytes: Count = 0
    head_start_bytes: Count = 0
    neighbour_bytes: Count = 0
    cache_bytes: Count = 0
    """The rest of the loaded bytes came from the store, and this rank was the first to get them."""
    received_bytes: Count = 0
    """What the reader has received from the store, as far as it has told this rank and no other."""
    pod_bytes: Count = 0
    """What the reader has to read for all of the pod's ranks."""
    seconds: Seconds = 0.0
    active: bool = False
    outran_cache: bool = False
    """It left out pieces that the node cache has room for, because the disk was behind."""


class HeadStart(msgspec.Struct):
    """Of the bytes that this pod's ranks will load, how many have been fetched for them, and when."""

    expected_bytes: Count
    began: Seconds
    latest: Seconds
    held_bytes: Count = 0
    """What the node had before."""
    received_bytes: Count = 0


class Record(msgspec.Struct):
    """What one process has done. Only its `Progress` writes it. Its times are on the monotonic clock."""

    updated: Seconds = 0.0
    phases: dict[Name, Seconds] = {}
    """When each phase began."""
    restarted: Seconds = 0.0
    """When this server began, if another ran in the pod before it."""
    holds_lock: bool = False
    """Its process holds `lock_path` for as long as it lives."""
    served_name: Text | None = None
    models: dict[Text, Text] = {}
    """Revisions by source."""
    reloaded: tuple[Text, Text] | None = None
    """The source that this rank began with, and the one whose weights a reload has put in its place."""
    verified_files: dict[Text, Verified] = {}
    verified_weights: dict[Text, Verified] = {}
    """Both by source."""
    staged: bool = False
    fetch_bytes: Count = 0
    head_start_bytes: Count = 0
    head_start: HeadStart | None = None
    wants_head_start: bool = True
    stages: Stages | None = None
    outage: bool = False
    """It went on from the node cache, because the store was unreachable."""
    warm_cache: Name | None = None
    adapter_lookups: dict[Name, Count] = {}
    """By result."""
    retries: dict[Name, Count] = {}
    errors: dict[Name, Count] = {}
    failure: Failure | None = None
    load: Load | None = None
    boot_steps: dict[Name, Seconds] = {}
    """When each step of the `booting` phase began."""
    boot_method: Name | None = None
    """For an engine or a worker: fork or spawn."""
    boot_fallbacks: Count = 0


def record_path(state_dir: Path, name: str) -> Path:
    return state_dir / f"{name}{_SUFFIX}"


def lock_path(state_dir: Path, name: str) -> Path:
    return state_dir / f"{name}.lock"


def read_records(state_dir: Path | None) -> dict[str, Record]:
    """Whatever can be read. Progress must never make a start fail."""
    records = {}
    with contextlib.suppress(OSError):
        for path in sorted(state_dir.glob(f"*{_SUFFIX}")) if state_dir else ():
            with contextlib.suppress(OSError, ValueError, RecursionError):
                if path.is_file():  # Opening a pipe would wait for its writer.
                    with path.open("rb") as file:
                        data = file.read(_MAX_RECORD_BYTES)
                    records[path.name.removesuffix(_SUFFIX)] = msgspec.json.decode(data, type=Record)
    for name, record in records.items():
        if state_dir and record.holds_lock and _is_free(lock_path(state_dir, name)):
            # It was killed. That cannot have been before the last sign of life.
            signs = (at for each in records.values() for at in (each.updated, *each.phases.values()))
            record.phases.setdefault(STOPPED, max(signs))
    return records


def _is_free(lock: Path) -> bool:
    with contextlib.suppress(OSError), try_lock(lock, shared=True) as free:
        return free
    return False


Records = Mapping[str, Record]


def loads_of(records: Records) -> list[Load]:
    """Head start acts on this and the next two. All else in a record is only reported.

    It stops at the first load, and tops up the node cache after the last.
    """
    return [record.load for record in records.values() if record.load]


def head_start_declined(records: Records) -> bool:
    return not all(record.wants_head_start for record in records.values())


def stages_of(records: Records) -> Stages | None:
    """Head start fetches only their layers."""
    return next((record.stages for record in records.values() if record.stages), None)
