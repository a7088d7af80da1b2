"""Reads a stream's spans into the Run:ai streamer's own ring, where there are no pieces to take or to give.

A blocked native read cannot be interrupted, and while it blocks the main thread no signal handler runs.
So the streamer lives in a thread of its own, and the caller waits for it with a deadline.

One failed request ends a run, and loses all that it had read ahead. So the runs after a failure are short,
and each request of theirs is a range of its own, which is kept. They grow until one can take all the rest.
"""

import atexit
import contextlib
import ctypes
import itertools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from runai_model_streamer import DistributedStreamer, FileChunks
from runai_model_streamer.s3_utils.s3_utils import S3Credentials

from modelstage.stores.interface import Store, StreamerAccess
from modelstage_vllm.streaming.reading import Reading, no_bytes
from modelstage_vllm.streaming.spans import Span
from modelstage_vllm.streaming.tuning import RING

_SHRINK, _GROW = 4, 2
_READ_BY_PYTHON = (RING, "RUNAI_STREAMER_NO_BOTO3_SESSION")
_OWN_FOLDER = "/proc/self/"
_POLL = 0.1
_EXIT_WAIT_SECONDS = 0.5
# When one S3 streamer closes, any other in the process ends early without an error.
_only_streamer = threading.Lock()


@contextlib.contextmanager
def native_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """The streamer's native code reads its settings for as long as it runs. `os.environ` hides them."""
    changes = {name: value for name, value in variables.items() if name not in _READ_BY_PYTHON}
    try:
        for name, value in changes.items():
            _put(name, value and _valid_in_a_child(value))
        yield
    finally:
        for name in changes:
            _put(name, os.environ.get(name))


@contextlib.contextmanager
def python_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Its Python code reads them only while it is given its files."""
    changes = {name: value for name in _READ_BY_PYTHON if (value := variables.get(name))}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    try:
        os.environ.update(changes)
        yield
    finally:
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _valid_in_a_child(value: str) -> str:
    """A child that is given no environment of its own inherits the native one."""
    if value.startswith(_OWN_FOLDER):
        return os.path.join(os.path.realpath(_OWN_FOLDER), value.removeprefix(_OWN_FOLDER))
    return value


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.unsetenv(name)
    else:
        os.putenv(name, value)


class StreamerFailed(Exception):
    """The streamer gave up, and has closed. Its own message names neither the object nor the cause."""


@atexit.register
def _leave_blocked_reads() -> None:
    """The streamer's C++ destructors would wait for its reads. End with the same status before they run."""
    if not _only_streamer.acquire(timeout=_EXIT_WAIT_SECONDS):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


@contextlib.contextmanager
def streamers_turn(store: Store, tuning: Mapping[str, str]) -> Iterator[StreamerAccess]:
    """Within this, one streamer may be made. It finds the store's credentials and the tuning."""
    with _only_streamer, store.streamer_access() as access, native_variables({**tuning, **access.variables}):
        yield access


class StreamerRun:
    """Reads the ranges ahead as far as the ring allows, and hands them over one at a time."""

    def __init__(self, ranges: list[Span], reading: Reading) -> None:
        self.is_on_the_network = False
        """Whether it has its turn, and reads through connections."""
        self._store = reading.store
        self._tuning = reading.variables
        self._ranges = ranges
        self._device = reading.settings.device
        # Copies and broadcasts must be ordered with the caller's, and vLLM does not use the default stream.
        self._stream = torch.cuda.current_stream(self._device) if self._device != "cpu" else None
        self._distributed = reading.settings.distributed
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="modelstage-streamer", daemon=True)
        self._thread.start()

    def arrivals(self, while_waiting: Callable[[], None]) -> Iterator[tuple[int, Any]]:
        """Each range's number and bytes. `while_waiting` is called often, and may raise to give up."""
        for _ in self._ranges:
            self._wanted.put(True)
            yield self._receive(while_waiting)

    def _receive(self, while_waiting: Callable[[], None]) -> tuple[int, Any]:
        while True:
            try:
                item: tuple[int, Any] | str = self._arrived.get(timeout=_POLL)
            except queue.Empty:
                while_waiting()
                continue
            if isinstance(item, str):
                raise StreamerFailed(item)
            return item

    def close(self, while_waiting: Callable[[], None] | None = None) -> None:
        """Ask the streamer to stop. It first drains its reads, which is waited for only on request."""
        self._wanted.put(False)
        while while_waiting and self._thread.is_alive():
            while_waiting()
            self._thread.join(_POLL)

    def _run(self) -> None:
        ending = "it ended early"  # Only a caller that is still owed a range will read this.
        try:
            if self._ranges:
                with streamers_turn(self._store, self._tuning) as access, DistributedStreamer() as streamer:
                    self.is_on_the_network = self._store.in_flight_variable is not None
                    self._pump(streamer, access)
        except Exception as error:
            ending = str(error) or type(error).__name__
        self._arrived.put(ending)

    def _pump(self, streamer: Any, access: StreamerAccess) -> None:
        if self._stream is not None:  # The current device and stream are per thread.
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        files: list[Any] = []
        firsts = []
        for number, item in enumerate(self._ranges):
            if not files or files[-1].path != access.root + item.stored.key:
                files.append(FileChunks(len(files), access.root + item.stored.key, [], []))
                firsts.append(number)
            files[-1].offsets.append(item.offset)
            files[-1].sizes.append(item.size)
        # Owned, because some models keep the tensors that they are handed. Discovering ranks is a
        # collective, which a rank that resumes alone must not enter.
        with python_variables({**self._tuning, **access.variables}):
            streamer.stream_files(
                files,
                S3Credentials(**access.credentials),
                self._device,
                self._distributed,
                owned=True,
                discover_ranks=self._distributed,
            )
        with contextlib.closing(streamer.get_chunks()) as chunks:
            for _ in self._ranges:
                if not self._wanted.get() or not (chunk := next(chunks, None)):
                    return
                self._arrived.put((firsts[chunk[0]] + chunk[1], chunk[2].view(-1)))
                del chunk
            next(chunks, None)  # Lets it finish, which the ranks of a collective do in step.


class _Attempts:
    """The bytes of each range in order, from as many runs as it takes. It starts at once, so close it."""

    def __init__(self, ranges: list[Span], reading: Reading) -> None:
        self._ranges = ranges
        self._reading = reading
        self._stalls = reading.stalls
        self._done = 0
        self._partial: Any = None  # The next range, of which `_kept` bytes have come.
        self._kept = 0
        self._limit: int | None = None  # The most requests in a run.
        self._run = StreamerRun(ranges, reading)

    def __iter__(self) -> Iterator[Any]:
        while self._done < len(self._ranges):
            try:
                for data in _in_order(self._run.arrivals(self._watch)):
                    if (data := self._completed_by(data)) is not None:
                        yield data
                    del data
                    self._stalls.restart_clock()
                self._run.close(self._watch)
                self._limit = self._limit and self._limit * _GROW
                if self._limit and self._limit > self._requests_ahead():
                    self._limit = None
            except StreamerFailed as failure:
                self._stalls.recover(self._next.stored, str(failure))
                self._limit = max(1, (self._limit or self._requests_ahead()) // _SHRINK)
            if self._done < len(self._ranges):
                rest = self._rest(split=self._limit is not None)
                self._run = StreamerRun(list(itertools.islice(rest, self._limit)), self._reading)

    def close(self, *, wait: bool = False) -> None:
        self._run.close(self._watch if wait and self._ranges else None)

    @property
    def _next(self) -> Span:
        return self._ranges[min(self._done, len(self._ranges) - 1)]

    def _watch(self) -> None:
        self._stalls.watch(self._next.stored, by_traffic=self._run.is_on_the_network)

    def _rest(self, *, split: bool) -> Iterator[Span]:
        kept = self._kept
        for whole in itertools.islice(self._ranges, self._done, None):
            step = self._reading.tuning.request_bytes if split else whole.size
            for at in range(kept, whole.size, step):
                yield Span(whole.stored, whole.offset + at, min(step, whole.size - at), [])
            kept = 0

    def _requests_ahead(self) -> int:
        """How many a run without a limit would have begun or queued."""
        ends = itertools.accumulate(part.size for part in self._rest(split=True))
        return sum(1 for _ in itertools.takewhile(lambda end: end <= self._reading.outstanding, ends))

    def _completed_by(self, part: Any) -> Any:
        """The next range's bytes, or None if more of them are to come."""
        size = self._next.size
        if len(part) < size:
            if self._partial is None:
                self._partial = torch.empty(size, dtype=torch.uint8, device=part.device)
            self._partial[self._kept : self._kept + len(part)] = part
            self._kept += len(part)
            if self._kept < size:
                return None
            part, self._partial, self._kept = self._partial, None, 0
        self._done += 1
        return part


def _in_order(arrivals: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    """The streamer keeps the order by itself, unless the user has told it not to."""
    parked = {}
    wanted = 0
    for number, data in arrivals:
        parked[number] = data
        del data
        while wanted in parked:
            wanted += 1
            yield parked.pop(wanted - 1)


def read_directly(reading: Reading) -> Generator[tuple[Span, Any], None, None]:
    """Each span with its bytes, once."""
    reading.log(head_start_bytes=0)
    reading.stalls.restart_clock()
    read = _read_together if reading.settings.distributed else _read_alone
    yield from read(reading, [span for span in reading.spans if span.size])
    reading.versions.confirm()


def _read_alone(reading: Reading, remote: list[Span]) -> Iterator[tuple[Span, Any]]:
    with contextlib.closing(_Attempts(remote, reading)) as attempts:
        arrivals = iter(attempts)
        for span in reading.spans:
            yield span, next(arrivals) if span.size else no_bytes()
            reading.stalls.restart_clock()
        attempts.close(wait=True)


def _read_together(reading: Reading, remote: list[Span]) -> Iterator[tuple[Span, Any]]:
    """Ranks take turns, so the order is the streamer's, and a rank may be waiting for another's read."""
    spans, stalls, delivered = reading.spans, reading.stalls, 0

    def next_span() -> Span:
        return spans[min(delivered, len(spans) - 1)]

    def watch() -> None:
        stalls.watch(next_span().stored, by_traffic=False)

    with contextlib.closing(StreamerRun(remote, reading)) as run:
        try:
            for number, data in run.arrivals(watch):
                delivered += 1
                yield remote[number], data
                del data
                stalls.restart_clock()
        except StreamerFailed as failure:  # The other ranks cannot go back with this one.
            raise stalls.explain(next_span().stored, str(failure)) from None
        yield from ((span, no_bytes()) for span in spans if not span.size)
        run.close(watch)
