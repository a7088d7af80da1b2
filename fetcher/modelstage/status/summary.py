"""One view of the whole start, merged from the records of the pod's processes."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from modelstage.model.names import lasting_name
from modelstage.status.records import (
    FAILED,
    FETCHER,
    PHASES,
    SERVER,
    START_PHASES,
    STOPPED,
    HeadStart,
    Load,
    Origin,
    Record,
    Records,
    Verified,
    loads_of,
)

BOOT_STEPS = ("import", "wait", "plugins", "configure", "engine", "workers", "model")
BOOT_METHODS = ("fork", "mixed", "spawn")
_SHORTEST_LOAD = 1e-9  # Dividing by less could give infinity, which JSON lacks.
_WORTH_OF_ARRIVAL = 0.95  # Only delivery completes a load.


@dataclass(frozen=True)
class RankStatus:
    """One rank's load, as /status shows it."""

    loaded_bytes: int
    expected_bytes: int
    head_start_bytes: int
    seconds: float
    bytes_per_second: float
    bytes_by_origin: dict[str, int]


@dataclass(frozen=True)
class BootStatus:
    """How vLLM's processes were started, and what took the time until the load."""

    method: str | None
    step_seconds: dict[str, float]
    fallbacks: int


@dataclass(frozen=True)
class Integrity:
    """What has been proved of one model. The bytes are those of weights, over the ranks that have ended."""

    source: str
    revision: str
    digest: str | None
    signer: str | None
    check: str
    verified_bytes: int
    unverified_bytes: int
    verified_file_bytes: int
    unverified_file_bytes: int

    @classmethod
    def of(cls, source: str, files: Verified, weights: Verified) -> "Integrity":
        """Until weights have streamed, and for an adapter, it tells of the small files."""
        main = weights if weights.bytes_by_check else files
        return cls(
            *(source, main.revision, main.digest, main.signer, main.check),
            *(weights.verified_bytes, weights.unverified_bytes, files.verified_bytes, files.unverified_bytes),
        )


@dataclass(frozen=True, kw_only=True)
class Status:
    """The body of /status."""

    phase: str
    staged: bool
    models: list[dict[str, str]]
    base_model: dict[str, str] | None
    integrity: list[Integrity]
    phase_seconds: dict[str, float]
    fetch_bytes: int
    head_start_bytes: int
    loaded_bytes: int
    expected_bytes: int
    progress: float
    eta_seconds: float | None
    ranks: dict[str, RankStatus]
    retries: dict[str, int]
    errors: dict[str, int]
    adapter_lookups: dict[str, int]
    warm_cache: str | None
    outage: bool
    boot: BootStatus
    last_error: dict[str, str] | None


def summarise(records: Records) -> Status:
    # The fetcher goes first, so that a server which staged again overrules it. A reload overrules both.
    ordered = [records[n] for n in sorted(records, key=lambda n: (n != FETCHER, bool(records[n].reloaded)))]
    loads = loads_of(records)
    ranks = {load.rank: _rank_status(load) for load in loads}
    loaded = sum(load.loaded_bytes for load in loads)
    expected = sum(load.expected_bytes for load in loads)
    failures = sorted((r.failure for r in ordered if r.failure), key=lambda failure: failure.at)
    final = next((each for each in failures if each.final), None)  # It brought the other ranks down.
    last = final or next(reversed(failures), None)
    began = _phase_starts(records)
    now = final.at if final else began.get(STOPPED, time.monotonic())
    progress, seconds_left = _estimate(records, began.get("loading"))
    models = {source: revision for record in ordered for source, revision in record.models.items()}
    base_model = _base_model(records, models)
    if base_model and (reloaded := ordered[-1].reloaded) and reloaded[1] in models:
        base_model |= {"source": reloaded[1], "revision": models[reloaded[1]]}
        if reloaded[0] != reloaded[1]:
            models.pop(reloaded[0], None)
    return Status(
        phase=FAILED if final else next(reversed(began), PHASES[0]),
        staged=any(record.staged for record in ordered),
        models=[{"source": source, "revision": revision} for source, revision in models.items()],
        base_model=base_model,
        integrity=[found for source in models.items() if (found := _integrity(*source, ordered))],
        phase_seconds={phase: took for phase, took in _lengths(began, now).items() if phase in START_PHASES},
        fetch_bytes=sum(record.fetch_bytes for record in ordered),
        head_start_bytes=sum(record.head_start_bytes for record in ordered),
        loaded_bytes=loaded,
        expected_bytes=expected,
        progress=progress,
        eta_seconds=None if final or STOPPED in began else seconds_left,
        ranks=ranks,
        retries=dict(sum((Counter(record.retries) for record in ordered), Counter[str]())),
        errors=dict(sum((Counter(record.errors) for record in ordered), Counter[str]())),
        adapter_lookups=dict(sum((Counter(record.adapter_lookups) for record in ordered), Counter[str]())),
        warm_cache=next((record.warm_cache for record in ordered if record.warm_cache), None),
        outage=any(record.outage for record in ordered),
        boot=_boot_status(ordered, began.get("loading") or began.get("serving") or now),
        last_error={"reason": last.reason, "message": f"{last.problem} {last.remedy}"} if last else None,
    )


def _integrity(source: str, revision: str, records: list[Record]) -> Integrity | None:
    files, weights = None, Verified(revision)
    for record in records:
        if (found := record.verified_files.get(source)) and found.revision == revision:
            files = found
        if (found := record.verified_weights.get(source)) and found.revision == revision:
            weights.digest, weights.signer = found.digest, found.signer
            for check, count in found.bytes_by_check.items():
                weights.add(check, count)
    return Integrity.of(source, files, weights) if files else None


def _base_model(records: Records, models: Mapping[str, str]) -> dict[str, str] | None:
    """Each process names it before its companions. Only `serve` knows what clients call it."""
    server = records.get(SERVER) or Record()
    if (source := next(iter(server.models or models), None)) is None:
        return None
    name = server.served_name or lasting_name(source)
    return {"name": name, "source": source, "revision": models[source]}


def _boot_status(records: list[Record], end: float) -> BootStatus:
    began = {
        step: min(times)
        for step in BOOT_STEPS
        if (times := [record.boot_steps[step] for record in records if step in record.boot_steps])
    }
    methods = {record.boot_method for record in records if record.boot_method}
    return BootStatus(
        method="mixed" if len(methods) > 1 else next(iter(methods), None),
        step_seconds=_lengths(began, end),
        fallbacks=sum(record.boot_fallbacks for record in records),
    )


def _rank_status(load: Load) -> RankStatus:
    rate = load.loaded_bytes / load.seconds if load.seconds > _SHORTEST_LOAD else 0.0
    shared = {
        Origin.HEAD_START.value: load.head_start_bytes,
        Origin.NEIGHBOUR.value: load.neighbour_bytes,
        Origin.CACHE.value: load.cache_bytes,
    }
    origins = {Origin.STORE.value: max(0, load.loaded_bytes - sum(shared.values())), **shared}
    return RankStatus(
        load.loaded_bytes, load.expected_bytes, load.head_start_bytes, load.seconds, rate, origins
    )


def _phase_starts(records: Records) -> dict[str, float]:
    """A phase begins with the first process to enter it, except that loading lasts until all ranks end it.

    What came before a restart of the server belongs to an earlier start.
    """
    since = max((record.restarted for record in records.values()), default=0.0)
    if FETCHER in records and not records[FETCHER].staged:  # The server still waits for that one.
        since = 0.0
    loads, began = loads_of(records), {}
    for phase in PHASES:
        times = [at for record in records.values() if (at := record.phases.get(phase, -1)) >= since]
        if times and phase != "warming":
            began[phase] = min(times)
        elif times and all(not load.active and load.local_ranks <= len(times) for load in loads):
            began[phase] = max(times)
    return began


def _lengths(began: Mapping[str, float], end: float) -> dict[str, float]:
    """Each lasts until the next begins."""
    ends = [*list(began.values())[1:], end]
    return {
        name: round(max(0.0, to - since), 3) for (name, since), to in zip(began.items(), ends, strict=False)
    }


def _estimate(records: Records, loading_began: float | None) -> tuple[float, float | None]:
    """How far the weights have come, from 0 to 1, and the seconds left, once something has moved.

    Tensors are delivered late and in bursts: the streamer reads many at once, and head start reads before
    vLLM asks for any. So bytes count from the moment that they arrive.
    """
    loads = loads_of(records)
    heads = (record.head_start for record in records.values() if record.head_start)
    # With all of the model on the node, delivery is all there is to measure.
    head = next((each for each in heads if each.held_bytes < each.expected_bytes), HeadStart(0, 0, 0))
    begun = _share(len(loads), max((load.local_ranks for load in loads), default=1))
    needed = max([head.expected_bytes, *(load.pod_bytes for load in loads)])
    received = head.received_bytes + sum(load.received_bytes for load in loads)
    arrived = _share(head.held_bytes + received, needed) if needed else 0.0
    # A full head start waits for vLLM's boot, which says nothing about the link.
    ahead = max(0.0, min(head.latest, loading_began or head.latest) - head.began)

    def rest_of_transfer(seconds: float) -> float | None:
        return round((1 - arrived) * needed * (ahead + seconds) / received, 1) if received else None

    def rest_of(load: Load) -> float | None:
        done = _share(load.loaded_bytes, load.expected_bytes)
        if arrived == 1 and done:  # Only the copying is left.
            return _rest(done, load.seconds)
        return _rest(done, ahead + load.seconds) if done > arrived else rest_of_transfer(load.seconds)

    expected = sum(load.expected_bytes for load in loads)
    delivered = begun * _share(sum(load.loaded_bytes for load in loads), expected) if expected else 0.0
    rests = [rest_of(load) for load in loads] + ([rest_of_transfer(0)] if not loads else [])
    progress = delivered + _WORTH_OF_ARRIVAL * max(0.0, arrived - delivered)
    return progress, None if None in rests else max(rest or 0.0 for rest in rests)


def _rest(share: float, seconds: float) -> float:
    return round((1 - share) * seconds / share, 1)


def _share(part: float, whole: float) -> float:
    return 1.0 if part >= whole else part / whole
