"""This process's own record, kept current in the state directory."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.status.records import (
    MAX_COUNT,
    PHASES,
    Failure,
    HeadStart,
    Load,
    Origin,
    Record,
    Stages,
    Verified,
    read_records,
    record_path,
)
from modelstage.system.files import PRIVATE_FILE, PRIVATE_FOLDER, make_folder, write_whole

_WRITE_INTERVAL = 0.2


class Progress:
    """Without a state directory, or with one that cannot be written, it only counts.

    Without `background` there is no thread, and the record is written only by the calls that flush it.
    """

    def __init__(self, state_dir: Path | None = None, name: str = "", *, background: bool = True) -> None:
        self.state_dir = state_dir
        self.name = name
        self._record = Record()
        self._load_began = 0.0
        self._lock = threading.Lock()
        self._written = b""
        self._warned = False
        self._closed = False
        if state_dir and background:
            threading.Thread(target=self._keep_current, name="modelstage-progress", daemon=True).start()

    def inherit(self, earlier: Record, *, phases: bool = False) -> None:
        """Carry on the counters of a process that came before, so that a crash loop shows in them."""
        record = self._record
        for ours, theirs in ((record.retries, earlier.retries), (record.errors, earlier.errors)):
            for slug in (reason.slug for reason in Reason if reason.slug in theirs):
                ours[slug] = _carry(ours.get(slug, 0), theirs[slug])
        record.fetch_bytes = _carry(record.fetch_bytes, earlier.fetch_bytes)
        record.boot_fallbacks = _carry(record.boot_fallbacks, earlier.boot_fallbacks)
        if phases:  # A time still to come is from before the node's reboot.
            record.phases = {
                p: at for p, at in earlier.phases.items() if p in PHASES and at <= time.monotonic()
            }

    def enter(self, phase: str) -> None:
        """Phases only go forward: staging an adapter or a draft is part of the phase that does it."""
        if not self._record.phases.keys() & PHASES[PHASES.index(phase) :]:
            self._record.phases[phase] = time.monotonic()
        self.flush()

    def is_a_restart(self) -> None:
        self._record.restarted = time.monotonic()

    def holds_its_lock(self) -> None:
        self._record.holds_lock = True

    def serves_as(self, name: str) -> None:
        self._record.served_name = name

    def begin_boot_step(self, step: str) -> None:
        self._record.boot_steps.setdefault(step, time.monotonic())
        self.flush()

    def booted_by(self, method: str) -> None:
        self._record.boot_method = method

    def boot_fell_back(self) -> None:
        self._record.boot_fallbacks += 1

    def staged(self, source: str, revision: str) -> None:
        self._record.models[source] = revision
        self._record.staged = True

    def unloaded(self, source: str) -> None:
        self._record.models.pop(source, None)
        self._record.verified_files.pop(source, None)

    def reloaded(self, old: str, new: str) -> None:
        """Both are sources."""
        self._record.reloaded = (self._record.reloaded or (old,))[0], new
        if old != new:
            self.unloaded(old)
        self.flush()

    def adapter_lookup_was(self, result: Literal["loaded", "unknown", "refused", "failed"]) -> None:
        self._record.adapter_lookups[result] = self._record.adapter_lookups.get(result, 0) + 1

    def verified_files(self, source: str, found: Verified) -> None:
        self._record.verified_files[source] = found

    def verified_weights(self, source: str, found: Verified) -> None:
        """At the end of a stream. A draft in the same checkpoint, or a reload, adds to the same counts."""
        total = msgspec.structs.replace(found, bytes_by_check=dict(found.bytes_by_check))
        if (earlier := self._record.verified_weights.get(source)) and earlier.revision == found.revision:
            for check, count in earlier.bytes_by_check.items():
                total.add(check, count)
        self._record.verified_weights[source] = total

    def warm_cache_was(self, result: str) -> None:
        self._record.warm_cache = result

    @contextlib.contextmanager
    def fetching_ahead(self, expected: int, held: int) -> Iterator[None]:
        """Around head start, until the load is over. Within it, `fetched` counts towards the load."""
        self._record.head_start = HeadStart(expected, time.monotonic(), time.monotonic(), held)
        try:
            yield
        finally:
            self._record.head_start = None

    def head_start_holds(self, count: int) -> None:
        self._record.head_start_bytes = count

    def went_on_in_outage(self) -> None:
        self._record.outage = True

    def reader_got(self, received: int, more_to_read: int) -> None:
        if load := self._record.load:
            load.received_bytes += received
            load.pod_bytes += more_to_read

    def outran_cache(self) -> None:
        if load := self._record.load:
            load.outran_cache = True

    def decline_head_start(self) -> None:
        self._record.wants_head_start = False

    def has_stages(self, stages: Stages) -> None:
        self._record.stages = stages

    @contextlib.contextmanager
    def loading(self, rank: str, local_ranks: int, expected: int) -> Iterator[None]:
        """Around one stream of weights. Within it, `delivered` counts."""
        load = self._record.load or Load(rank, local_ranks)
        load.expected_bytes += expected
        self._load_began = time.monotonic() - load.seconds
        load.active = True
        self._record.load = load
        self.enter("loading")
        try:
            yield
            self._record.phases["warming"] = time.monotonic()
        finally:
            load.seconds, load.active = time.monotonic() - self._load_began, False
            self.flush()

    def delivered(self, count: int, origin: Origin) -> None:
        if load := self._record.load:
            load.loaded_bytes += count
            load.head_start_bytes += count * (origin is Origin.HEAD_START)
            load.neighbour_bytes += count * (origin is Origin.NEIGHBOUR)
            load.cache_bytes += count * (origin is Origin.CACHE)

    def fetched(self, count: int) -> None:
        self._record.fetch_bytes += count
        if head := self._record.head_start:
            head.received_bytes += count
            head.latest = time.monotonic()

    def retried(self, error: ModelstageError) -> None:
        self._count(self._record.retries, error, final=False)

    def failed(self, error: ModelstageError) -> None:
        self._count(self._record.errors, error, final=True)
        self.flush()

    def snapshot(self) -> Record:
        return msgspec.json.decode(self._encode(), type=Record)

    def all_records(self) -> dict[str, Record]:
        """All the pod's records, with ours taken from memory."""
        return read_records(self.state_dir) | {self.name: self.snapshot()}

    def flush(self) -> None:
        if self.state_dir is None:
            return
        with self._lock:
            data = self._encode()
            if data == self._written:
                return
            try:
                make_folder(self.state_dir, PRIVATE_FOLDER)
                write_whole(record_path(self.state_dir, self.name), data, mode=PRIVATE_FILE)
                self._written = data
            except OSError as error:
                # A record that has stopped moving would show a start that is stuck.
                with contextlib.suppress(OSError):
                    record_path(self.state_dir, self.name).unlink()
                if not self._warned:
                    log.warning("state_dir_unwritable", state_dir=self.state_dir, cause=error.strerror)
                self._warned = True

    def close(self) -> None:
        self._closed = True
        self.flush()

    def _encode(self) -> bytes:
        if (load := self._record.load) and load.active:
            load.seconds = time.monotonic() - self._load_began
            self._record.updated = time.monotonic()
        return msgspec.json.encode(self._record)

    def _count(self, counter: dict[str, int], error: ModelstageError, *, final: bool) -> None:
        slug = error.reason.slug
        counter[slug] = counter.get(slug, 0) + 1
        if not (self._record.failure and self._record.failure.final):
            self._record.failure = Failure.of(error, final=final)

    def _keep_current(self) -> None:
        while True:
            time.sleep(_WRITE_INTERVAL)  # In some builds of Python, Event.wait goes by the wall clock.
            if self._closed:
                return
            self.flush()


def _carry(ours: int, theirs: int) -> int:
    """Their sum, unless that would leave no room to count on."""
    return ours + theirs if ours + theirs < MAX_COUNT // 2 else ours
