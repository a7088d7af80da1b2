"""What a rank and its reader say to each other, over a Unix socket.

The reader first passes the window's descriptor. The rank sends `Join`, and then gets one `Answer` to each
`Ask`. `serve` does the same with `HeadStart`, and is handed no piece.
"""

import os
import socket
import struct
from typing import Any, NamedTuple

import msgspec

from modelstage.pieces.layout import Range
from modelstage.status.records import Failure, Origin

NUMBER = struct.Struct("<Q")
"""The reader's process ID, which comes with the descriptor, and the length before each message."""
ANSWER_SECONDS = 0.5
"""An answer comes this soon, if need be without pieces, so that a frozen reader shows."""
_CREDENTIALS = struct.Struct("iII")


class Join(msgspec.Struct, tag=True):
    """A rank says what it wants."""

    rank: str
    ranks: int
    """How many are to come in all."""
    ranges: dict[str, list[Range]]
    """By the shard's key."""
    holds: int = 0
    """The most bytes of the window that it will hold at once."""


class HeadStart(msgspec.Struct, tag=True):
    """Read up to `budget` bytes of these until the ranks have come."""

    ranges: dict[str, list[Range]]
    budget: int


class Ask(msgspec.Struct):
    """For the next pieces. The rank will not look at the `released` ones again."""

    released: list[int]


class Delivery(NamedTuple):
    """A piece that the rank now holds, at `address` in the window."""

    number: int
    key: str
    offset: int
    end: int
    address: int
    origin: Origin


class News(msgspec.Struct):
    """What the reader has to report. It has no record of its own, so it tells each thing to one rank."""

    received: int = 0
    retries: list[Failure] = []
    events: list[dict[str, Any]] = []
    """For the log, where the reader does not write that itself."""


class Answer(msgspec.Struct):
    """With neither pieces, `methods` nor a `failure`, the rank asks again."""

    pieces: list[Delivery] = []
    methods: dict[str, str] | None = None
    """Ends the load: no shard has changed, and this is what verified each."""
    failure: Failure | None = None
    news: News = msgspec.field(default_factory=News)
    reused: int = 0
    """The bytes at the window's start that keep their pages until the reader ends, and so may be pinned."""
    to_read: int = 0
    """For all ranks together."""
    head_start_bytes: int = 0
    is_offline: bool = False
    outran_cache: bool = False


def frame(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return NUMBER.pack(len(data)) + data


def process_behind(line: socket.socket) -> int:
    """Its ID, or 0 for another user's. Other containers can reach an abstract socket, but have no ID here."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return int(pid) if uid == os.geteuid() else 0
