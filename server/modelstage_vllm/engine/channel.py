"""How vLLM's processes tell their supervisor what it acts on. Progress records only report.

Each message is a datagram to an abstract Unix socket, which needs no volume. The pod's other containers can
reach such a socket too, so a message counts only if the kernel says that a process of ours sent it.

For a drain, each API server keeps a connection to a second socket. The supervisor sends the routes that must
go on answering, and ends its half. The API server answers IDLE, or says why it cannot tell.
"""

import contextlib
import enum
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterator

import msgspec

from modelstage.errors import ModelstageError
from modelstage.status.records import Failure
from modelstage.system.environment import variable

VARIABLE = "MODELSTAGE_CHANNEL"
"""The socket's name. Only the processes of `serve` have it."""
SUPERVISOR_VARIABLE = "MODELSTAGE_SUPERVISOR"
"""The name of the socket for drains."""
IDLE = b"idle"
ENGINE_DEAD = b"the engine has died"
_CREDENTIALS = struct.Struct("iII")  # The sender's PID, UID and GID.
_MAX_BYTES = 1 << 18
_SEND_SECONDS = 10.0
_BEAT_SECONDS = 0.5
_CHAIN_SECONDS = 30.0  # Errors that are closer together than this have one cause.


class Event(enum.Enum):
    """What a process can tell."""

    READING_FLAGS = enum.auto()
    FORKED = enum.auto()
    FORK_UNSAFE = enum.auto()
    SETTINGS_AT_FAULT = enum.auto()
    RANKS_MET = enum.auto()
    LOADING = enum.auto()
    LOADED = enum.auto()
    SERVING = enum.auto()
    VLLM_ERROR = enum.auto()
    FAILED = enum.auto()


def tell(event: Event, text: str = "", error: ModelstageError | None = None) -> None:
    """`text` is a rank's label, or vLLM's error. Without a supervisor on this node, nobody hears."""
    if name := variable(VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.settimeout(_SEND_SECONDS)
            line.connect(f"\0{name}")
            line.send(msgspec.json.encode((event, text, error and Failure.of(error))))


@contextlib.contextmanager
def heartbeat(rank: str) -> Iterator[None]:
    """Around a load, so that the supervisor can tell a rank that waits from one that is frozen."""
    over, turn = threading.Event(), threading.Lock()

    def beat() -> None:
        while not over.is_set():
            with turn:
                if not over.is_set():
                    tell(Event.LOADING, rank)
            time.sleep(_BEAT_SECONDS)  # In some builds of Python, Event.wait goes by the wall clock.

    threading.Thread(target=beat, name="modelstage-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        with turn:  # No beat may follow this.
            over.set()
            tell(Event.LOADED, rank)


class Channel:
    """The supervisor's end, with all that it has heard of one run of vLLM."""

    def __init__(self) -> None:
        self.name = f"modelstage-{secrets.token_hex(16)}"
        self.events: set[Event] = set()
        self.failure: ModelstageError | None = None
        """The first. Those after it are ranks that it brought down."""
        self.errors: list[tuple[float, str]] = []
        """vLLM's last chain of errors, each with its time."""
        self.silences: dict[str, float] = {}
        """For each rank that is loading, the seconds that the watchdog has counted since its last beat."""
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind(f"\0{self.name}")

    def receive(self) -> bool:
        """Takes one message, if there is any."""
        try:
            data, ((_, _, sender),), _, _ = self.socket.recvmsg(
                _MAX_BYTES, socket.CMSG_LEN(_CREDENTIALS.size)
            )
        except BlockingIOError:
            return False
        pid, uid, _ = _CREDENTIALS.unpack(sender)
        if pid and uid == os.getuid():  # A process in another container has no PID here.
            with contextlib.suppress(ValueError):
                self._note(*msgspec.json.decode(data, type=tuple[Event, str, Failure | None]))
        return True

    def _note(self, event: Event, text: str, failure: Failure | None) -> None:
        self.events.add(event)
        if event is Event.LOADING:
            self.silences[text] = 0.0
        elif event is Event.LOADED:
            self.silences.pop(text, None)
        elif event is Event.VLLM_ERROR:
            now = time.monotonic()
            self.errors = [each for each in self.errors if now - each[0] < _CHAIN_SECONDS] + [(now, text)]
        elif failure:
            self.failure = self.failure or failure.error
