"""What the rest of modelstage needs of a store. tests/fetcher/stores/test_interface.py holds each to it."""

import abc
import contextlib
import io
import mmap
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.model.listing import Page, StoredObject
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.stores.location import Connection, Location

Send = Callable[[int, memoryview], Awaitable[None]]
"""Sends one part of an object. Parts count from 0, come in any order, and may be sent again."""
SOURCE_CHANGED_REMEDY = "Wait for the upload to finish and start again. Give each revision its own folder."
GIT_BLOB = "git-blob"
"""An algorithm that only `Store.published_digest` names: SHA-1, with Git's prefix."""


def source_changed(problem: str, uri: str = "") -> ModelstageError:
    return ModelstageError(Reason.SOURCE_CHANGED, problem, SOURCE_CHANGED_REMEDY, uri=uri)


class Probe(NamedTuple):
    """When an object was last written, in any form that changes with each write, and the store's latency."""

    modified: str
    seconds: float
    encoding: str = ""
    """The Content-Encoding that the store keeps the object with, if any."""


class Checksum(NamedTuple):
    """What a store knows of an object's content."""

    crc: Check | None = None
    """A CRC, or else a SHA-256 of the whole object."""
    encrypted: bool = False
    """With a KMS key or a customer's. Then its ETag is no MD5, but each write gets a new one."""


@dataclass(frozen=True)
class StreamerAccess:
    """What the Run:ai streamer needs to read `root + key`. A variable that is None must be unset."""

    root: str
    credentials: dict[str, str | None] = field(default_factory=dict, repr=False)
    variables: dict[str, str | None] = field(default_factory=dict)
    descriptors: tuple[int, ...] = ()
    """Open files that the variables name, which its process must inherit."""


class KeyTaken(Exception):
    """A write that must not replace anything has met an object. It may be its own, from an earlier try."""


class Store(abc.ABC):
    """Objects by key. Each read is tied to the listed version, and each failure is a ModelstageError.

    A transient failure is retried until `timeout` passes without progress, unless `once` is set.
    """

    connection: Connection | None = None
    """As the store's answers have corrected it. None for a store that needs no network."""
    answering = False
    """Whether the latest attempt had an answer from a bucket's store itself, if only "slow down"."""

    def __init__(self, location: Location, connection: Connection | None, timeout: float, progress: Progress):
        self._location = location
        self._timeout = timeout
        self.progress = progress
        self._clock_ahead = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    @classmethod
    def configured_connection(cls, options: Options) -> Connection | None:
        return None

    @property
    def credential_source(self) -> str | None:
        """Where the credentials came from. None if there are none."""
        return None

    def now(self) -> float:
        """The time on the clock that `StoredObject.modified` is from. Ask after a listing."""
        return time.time() + self._clock_ahead

    def uri(self, key: str) -> str:
        return self._location.uri(key)

    def describe(self, key: str) -> str:
        """For a message."""
        return self.uri(key) + (f" at {self.connection.url}" if self.connection else "")

    @abc.abstractmethod
    async def list_page(self, prefix: str, token: str | None = None) -> Page:
        """One page of one folder. That of a missing folder is empty."""

    @abc.abstractmethod
    async def peek(self, prefix: str) -> list[str]:
        """Some of a folder's keys and sub-folders, from one cheap attempt. It is for guesses."""

    @abc.abstractmethod
    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        """Hand the range's bytes to the sink, each once."""

    @abc.abstractmethod
    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        """Confirm that the object is unchanged and readable."""

    async def write(self, key: str, path: Path) -> None:
        """Store a file that is not empty. It appears whole or not at all."""
        with path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        await self.put(key, data, replace=True)

    def streamer_access(self) -> contextlib.AbstractContextManager[StreamerAccess]:
        """With the credentials of the latest request."""
        raise NotImplementedError

    async def checksum(self, stored: StoredObject) -> Checksum:
        """That of a composite assumes that all parts but the last are as large as the first."""
        return Checksum()

    async def stands_by(self, stored: StoredObject, failed: Check) -> bool:
        """Whether a check that has failed was the right one. A composite is not, if the parts were uneven."""
        return True

    def published_digest(self, stored: StoredObject) -> Check | None:
        """A cryptographic digest that the listing gave, as the Hub's does."""
        return None

    async def put(self, key: str, data: memoryview, *, replace: bool = False) -> None:
        """Store a small object. Without `replace` it raises KeyTaken, where the store can tell."""
        raise NotImplementedError

    async def put_in_parts(self, key: str, fill: Callable[[Send], Awaitable[object]]) -> None:
        """Like `put`, for a bucket. `fill` sends every part, and is called again if they are lost."""
        raise NotImplementedError

    async def abort_uploads(self, key: str) -> None:
        """Free the parts that killed processes left for this key, as far as that is permitted."""
        raise NotImplementedError

    async def check_writable(self, key: str) -> None:
        """Fail as `put` would for want of permission, but write nothing."""
        raise NotImplementedError

    async def read_into(self, stored: StoredObject, buffer: memoryview, start: int) -> None:
        """Fill the buffer. After a failure or a cancellation, a thread may still be writing to it."""
        filled = 0

        def sink(chunk: bytes) -> None:
            nonlocal filled
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)

        await self.copy(stored, sink, start, start + len(buffer))

    async def read(self, stored: StoredObject, start: int = 0, end: int | None = None) -> bytes:
        buffer = io.BytesIO()
        await self.copy(stored, buffer.write, start, end)
        return buffer.getvalue()
