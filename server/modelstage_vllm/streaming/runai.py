"""One attempt with the Run:ai streamer, which takes most of its settings from the environment alone.

A blocked native read cannot be interrupted, and while it blocks the main thread no signal handler runs.
So the streamer lives in a thread of its own, and the caller waits for it with a deadline.
"""

import atexit
import contextlib
import ctypes
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from runai_model_streamer import DistributedStreamer, FileChunks
from runai_model_streamer.s3_utils.s3_utils import S3Credentials

from modelstage.stores.interface import Store, StreamerAccess
from modelstage_vllm.streaming.reading import Reading
from modelstage_vllm.streaming.spans import Span
from modelstage_vllm.streaming.tuning import RING

_READ_BY_PYTHON = (RING, "RUNAI_STREAMER_NO_BOTO3_SESSION")
_OWN_FOLDER = "/proc/self/"
_POLL = 0.1
_EXIT_WAIT_SECONDS = 0.5
# When one S3 streamer closes, any other in the process ends early without an error.
_only_streamer = threading.Lock()


@contextlib.contextmanager
def native_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """For its native code, which reads them for as long as it runs. `os.environ` does not show them."""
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
    """For its Python code, which reads them only while it is given its files."""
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
