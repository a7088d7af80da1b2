"""A rank's end of the line to its reader. The first to want a reader starts it."""

import contextlib
import errno
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Generator
from typing import TypeVar

import msgspec

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.staged import Manifest
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.retry import silence_limit
from modelstage.streaming.messages import (
    NUMBER,
    Answer,
    Ask,
    Delivery,
    HeadStart,
    Join,
    frame,
    process_behind,
)
from modelstage.streaming.plan import Plan
from modelstage.system.resources import allowed_processors
from modelstage.system.tasks import in_background

_T = TypeVar("_T")
_STARTS = 3
_STEP_SECONDS = 1.0
_LISTEN_PAUSES = (0.001, 0.01, 0.1, 1.0)  # Another rank has the name, and is about to listen.
_NAME_TAKEN = "another container or user has the name of the reader's socket"


class ReaderProcess:
    """It does its imports at once, and then waits for its work. If it is dropped before that, it ends."""

    def __init__(self, scheme: str) -> None:
        self._line, theirs = socket.socketpair()
        with theirs:
            # -P: a file in the working directory must not stand in for one of its imports.
            command = [sys.executable, "-P", "-m", "modelstage.streaming", scheme, str(os.getpid())]
            process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        self.pid = process.pid
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, allowed_processors())
        self._kill = weakref.finalize(self, process.kill)
        weakref.finalize(self, self._line.close)
        in_background(process.wait)

    def begin(self, listener: socket.socket, make_plan: Callable[[], Plan]) -> None:
        with open(os.memfd_create("modelstage-plan"), "wb") as plan:
            pickle.dump(make_plan(), plan)
            plan.flush()
            socket.send_fds(self._line, [b"!"], [listener.fileno(), plan.fileno()], socket.MSG_NOSIGNAL)
        self._kill.detach()


class Line:
    """Close it. Without a `name` the reader is this rank's alone. `make_plan` is called only to start one.

    A reader that ends before it has handed over a piece is started again. After that its end is a failure,
    because another could not vouch for what the first has handed over.
    """

    def __init__(
        self,
        name: str | None,
        request: Join | HeadStart,
        manifest: Manifest,
        make_plan: Callable[[], Plan],
        timeout: float,
        progress: Progress,
        spare: ReaderProcess | None = None,
    ) -> None:
        self.window = -1
        """Its descriptor, once an answer has come."""
        self.latest = Answer()
        self._name, self._request, self._manifest, self._make_plan = name, request, manifest, make_plan
        self._silence = silence_limit(timeout)
        self._progress = progress
        self._spare = spare
        self._socket: socket.socket | None = None
        self._pid: int | None = None
        self._starts_left = _STARTS if isinstance(request, Join) else 1
        self._is_closed = False
        self._to_read = 0  # The most that any reader has named, since one may be started again.
        self._owner = os.getpid()

    def pieces(self, released: Callable[[], list[int]] = list) -> Generator[Delivery, None, None]:
        """In reading order. Only its end shows that all is verified and unchanged.

        `released` is asked whenever all have been taken. The others stay as they are, even after `close`.
        """
        while self.latest.methods is None:
            yield from self.ask(released()).pieces

    def open(self) -> None:
        """Wait until the reader has started. `ask` does that too."""
        self._with_reader(lambda: None)

    def ask(self, released: list[int]) -> Answer:
        def exchange() -> Answer:
            self._send(Ask(released))
            (length,) = NUMBER.unpack(self._receive(NUMBER.size))
            return msgspec.msgpack.decode(self._receive(length), type=Answer)

        answer = self._with_reader(exchange)
        if answer.pieces:
            self._starts_left = 0
        self._report(answer)
        self.latest = answer
        if answer.failure:
            raise answer.failure.error
        return answer

    def interrupt(self) -> None:
        """From any thread. It also reaches the reader if a fork of this process has the socket."""
        self._is_closed = True
        if line := self._socket:
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if os.getpid() == self._owner:  # A fork that ends must leave the line to its parent.
            self.interrupt()
        self._disconnect()

    def _with_reader(self, work: Callable[[], _T]) -> _T:
        while True:
            try:
                if not self._socket:
                    self._connect()
                return work()
            except ConnectionError:
                self._disconnect()
                if self._starts_left <= 0 or self._is_closed:
                    raise self._failure(
                        Reason.STREAM_FAILED, "has ended, most often for lack of memory"
                    ) from None
            except TimeoutError:
                if self._pid:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(self._pid, signal.SIGKILL)
                raise self._failure(
                    Reason.STORE_STALLED, f"has been frozen for {self._silence:.0f} s"
                ) from None
            except OSError as error:
                problem = f"cannot be started: {error}"
                raise file_limit_failure(error) or self._failure(Reason.STREAM_FAILED, problem) from None

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        if self.window >= 0:
            os.close(self.window)
        self._socket, self._pid, self.window = None, None, -1

    def _connect(self) -> None:
        self._starts_left -= 1
        if self._name and not self._join_or_start(self._name):
            if isinstance(self._request, HeadStart):  # No rank would find its reader.
                raise OSError(_NAME_TAKEN)
            log.warning("sharing_off", why=_NAME_TAKEN)
            self._name, self._request = None, msgspec.structs.replace(self._request, ranks=1)
        if not self._name:
            self._join_or_start(f"modelstage-reader-{secrets.token_hex(16)}")
        pid, descriptors = self._patiently(lambda line: socket.recv_fds(line, NUMBER.size, 1)[:2])
        if not descriptors:
            raise ConnectionResetError
        (self._pid,), (self.window,) = NUMBER.unpack(pid), descriptors
        os.set_inheritable(self.window, False)
        self._send(self._request)

    def _join_or_start(self, name: str) -> bool:
        """Only one process can bind the name, and it is free again when the reader has ended."""
        spare, self._spare = self._spare, None
        for pause in _LISTEN_PAUSES:
            with socket.socket(socket.AF_UNIX) as listener:
                try:
                    listener.bind(f"\0{name}")
                    listener.listen()
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    listener.close()
                self._socket = line = socket.socket(socket.AF_UNIX)
                line.settimeout(_STEP_SECONDS)
                if not line.connect_ex(f"\0{name}") and process_behind(line):
                    if listener.fileno() >= 0:
                        process = spare or ReaderProcess(self._manifest.location.scheme)
                        self._pid = process.pid
                        process.begin(listener, self._make_plan)
                    return True
            self._disconnect()
            time.sleep(pause)
        return False

    def _send(self, message: msgspec.Struct) -> None:
        rest = memoryview(frame(message))
        while rest:
            rest = rest[self._patiently(lambda line: line.send(rest, socket.MSG_NOSIGNAL)) :]  # noqa: B023

    def _receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._patiently(lambda line: line.recv(count - len(data)))):  # noqa: B023
                raise ConnectionResetError
            data += more
        return data

    def _patiently(self, call: Callable[[socket.socket], _T]) -> _T:
        """In steps, since this process may have been paused along with the reader."""
        assert self._socket
        for _ in range(round(self._silence / _STEP_SECONDS)):
            with contextlib.suppress(TimeoutError):
                return call(self._socket)
        raise TimeoutError

    def _report(self, answer: Answer) -> None:
        progress, news = self._progress, answer.news
        for event in news.events:
            getattr(log, event.pop("level"))(**event)
        for retry in news.retries:
            progress.retried(retry.error)
        if answer.is_offline:
            progress.went_on_in_outage()
        if answer.outran_cache:
            progress.outran_cache()
        progress.reader_got(news.received, more := max(0, answer.to_read - self._to_read))
        self._to_read += more

    def _failure(self, reason: Reason, what: str) -> ModelstageError:
        return ModelstageError(
            reason,
            f"The process that reads {self._manifest.source} {what}.",
            "Check the container's limits, the node's memory pressure and the log above, and start again.",
        )
