"""This process's own record, kept current in the state directory."""

import contextlib
import threading
import time
from collections import Counter
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError
from modelstage.manifest import Manifest
from modelstage.status.logs import log
from modelstage.status.records import Failure, Record, read_records, record_path
from modelstage.system.files import make_folder, write_whole

_WRITE_INTERVAL = 0.2


class Progress:
    """Without a state directory, or with one that cannot be written, it only counts.

    Without `background` there is no thread, and the record is written only by the calls that flush it.
    """

    def __init__(self, state_dir: Path | None = None, name: str = "", *, background: bool = True) -> None:
        self.state_dir = state_dir
        self.name = name
        self.record = Record()
        self._lock = threading.Lock()
        self._written = b""
        self._warned = False
        self._closed = threading.Event()
        if state_dir and background:
            threading.Thread(target=self._keep_current, name="modelstage-progress", daemon=True).start()

    def inherit(self, earlier: Record) -> None:
        """Carry on the counters of a process that came before, so that a crash loop shows in them."""
        self.record.retries = dict(Counter(self.record.retries) + Counter(earlier.retries))
        self.record.errors = dict(Counter(self.record.errors) + Counter(earlier.errors))
        self.record.fetch_bytes += earlier.fetch_bytes
        self.record.boot_fallbacks += earlier.boot_fallbacks

    def enter(self, phase: str) -> None:
        self.record.phases.setdefault(phase, time.time())
        self.flush()

    def begin_boot_step(self, step: str) -> None:
        self.record.boot_steps.setdefault(step, time.time())
        self.flush()

    def staged(self, *manifests: Manifest) -> None:
        self.record.models |= {manifest.source: manifest.revision for manifest in manifests}
        self.record.staged = True

    def fetched(self, count: int) -> None:
        self.record.fetch_bytes += count

    def retried(self, error: ModelstageError) -> None:
        self._count(self.record.retries, error, final=False)

    def failed(self, error: ModelstageError) -> None:
        self._count(self.record.errors, error, final=True)
        self.flush()

    def all_records(self) -> dict[str, Record]:
        """All the pod's records, with ours taken from memory."""
        return read_records(self.state_dir) | {self.name: self.record}

    def flush(self) -> None:
        if self.state_dir is None:
            return
        with self._lock:
            if self.record.load and self.record.load.active:
                self.record.updated = time.time()  # The heartbeat that the watchdog listens for.
            data = msgspec.json.encode(self.record)
            if data == self._written:
                return
            try:
                make_folder(self.state_dir)
                write_whole(record_path(self.state_dir, self.name), data)
                self._written = data
            except OSError as error:
                # A record that has stopped moving would look like a frozen process.
                with contextlib.suppress(OSError):
                    record_path(self.state_dir, self.name).unlink()
                if not self._warned:
                    log.warning("state_dir_unwritable", state_dir=self.state_dir, cause=error.strerror)
                self._warned = True

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def _count(self, counter: dict[str, int], error: ModelstageError, *, final: bool) -> None:
        slug = error.reason.slug
        counter[slug] = counter.get(slug, 0) + 1
        if not (self.record.failure and self.record.failure.final):
            self.record.failure = Failure(slug, error.problem, error.remedy, time.time(), final)

    def _keep_current(self) -> None:
        while not self._closed.wait(_WRITE_INTERVAL):
            self.flush()
