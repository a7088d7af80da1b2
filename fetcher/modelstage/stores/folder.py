"""A folder as a store: a volume claim, an image volume or a disk. Symbolic links are followed.

The functions here block, so the store runs each in a thread: a network volume can hang.
"""

import asyncio
import contextlib
import errno
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.model import limits
from modelstage.model.listing import Page, StoredObject
from modelstage.stores.interface import (
    SOURCE_CHANGED_REMEDY,
    KeyTaken,
    Probe,
    Store,
    StreamerAccess,
    source_changed,
)
from modelstage.stores.location import Location
from modelstage.stores.retry import RetryBudget, call_with_deadline
from modelstage.system.files import make_folder, replacing, write_whole
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import gather_or_cancel, in_thread

_SAMPLE = 64 * KIB
_FILE_SYSTEM_FOLDERS = ("lost+found", ".snapshot", ".snapshots", ".zfs")


_GONE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ESPIPE)


T = TypeVar("T")

_THREADS = 16
_BATCH = 16  # Files to look at in one call. On a network volume, each is a round trip.
_CHUNK = 2 * MIB
_PEEK_NAMES = 1000


class FolderStore(Store):
    """Only `write` and `put` change anything, and only `seal` does that to a model's source."""

    def streamer_access(self) -> contextlib.AbstractContextManager[StreamerAccess]:
        return contextlib.nullcontext(StreamerAccess("/"))

    async def list_page(self, prefix: str, token: str | None = None) -> Page:
        def keys_in_folder() -> list[str]:
            keys = [prefix + name for name in _names_in(prefix)]
            if prefix != self._location.prefix:
                _refuse_loop(prefix)
            return keys

        keys = await self._call(prefix, keys_in_folder)
        limits.check(len(keys), limits.MAX_KEYS, f"files in /{prefix}")
        pages = await gather_or_cancel(
            self._call(prefix, functools.partial(_page_of, keys[first : first + _BATCH]))
            for first in range(0, len(keys), _BATCH)
        )
        return Page([item for p in pages for item in p.objects], [name for p in pages for name in p.folders])

    async def peek(self, prefix: str) -> list[str]:
        def entries() -> list[str]:
            keys = (prefix + name for name in _names_in(prefix)[:_PEEK_NAMES])
            return [
                f"{key}/" if os.path.isdir(f"/{key}") else key for key in keys if os.path.exists(f"/{key}")
            ]

        return await self._call(prefix, entries, once=True)

    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        stop = stored.size if end is None else min(end, stored.size)
        while True:  # At least once: a broken link is listed as empty, and only opening it shows the fault.
            buffer = bytearray(max(0, min(stop - start, _CHUNK)))
            await self.read_into(stored, memoryview(buffer), start)
            sink(buffer)  # type: ignore[arg-type]  # To make bytes of it would copy it.
            if (start := start + len(buffer)) >= stop:
                return

    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        began = time.monotonic()
        changed = await self._read(stored, memoryview(bytearray(min(1, stored.size))), 0, once=once)
        return Probe(str(changed), time.monotonic() - began)

    async def write(self, key: str, path: Path) -> None:
        def copy_to(target: Path) -> None:
            with volume_errors(target.parent):
                make_folder(target.parent)
                with path.open("rb") as source, replacing(target) as file:
                    shutil.copyfileobj(source, file)

        await in_thread(lambda: copy_to(Path("/", key)))

    async def put(self, key: str, data: memoryview, *, replace: bool = False) -> None:
        def write(target: Path) -> None:
            if not replace and os.path.lexists(target):
                raise KeyTaken
            with volume_errors(target.parent):
                make_folder(target.parent)
                write_whole(target, bytes(data), durable=True)

        await in_thread(lambda: write(Path("/", key)))

    async def check_writable(self, key: str) -> None:
        def try_in(folder: Path) -> None:
            with volume_errors(folder):
                try:
                    tempfile.TemporaryFile(dir=folder).close()
                except OSError as error:  # It would name the temporary file.
                    raise OSError(error.errno, error.strerror, f"/{key}") from None

        await in_thread(lambda: try_in(Path("/", key).parent))

    async def read_into(self, stored: StoredObject, buffer: memoryview, start: int) -> None:
        await self._read(stored, buffer, start)
        self.progress.fetched(len(buffer))

    async def _read(self, stored: StoredObject, buffer: memoryview, start: int, *, once: bool = False) -> int:
        """Returns the file's change time."""
        read = functools.partial(_read_into, stored.key, buffer, start)
        count, found, changed = await self._call(stored.key, read, once=once)
        if found != stored or count != len(buffer):
            problem = f"/{stored.key} was written or replaced since it was listed."
            raise source_changed(problem, self.uri(stored.key))
        return changed

    @functools.cached_property
    def _threads(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_THREADS)

    async def _call(self, key: str, function: Callable[[], T], *, once: bool = False) -> T:
        def attempt() -> T:
            try:
                return function()
            except OSError as error:
                raise _explain(error, self._location, key) from None

        async with self._threads:
            budget = RetryBudget(self._timeout, self.progress)
            return await budget.run(lambda: call_with_deadline(attempt, self._location, self._timeout), once)


def _names_in(prefix: str) -> list[str]:
    """Without what the file system keeps there for itself, and the kubelet's `..data`."""
    try:
        names = os.listdir(f"/{prefix}")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if name not in _FILE_SYSTEM_FOLDERS and not name.startswith(".."))


def _refuse_loop(prefix: str) -> None:
    """The kernel does not notice a link to a folder that holds the link."""
    folder = Path("/", prefix)
    if folder.is_symlink() and any(
        above.resolve().is_relative_to(folder.resolve()) for above in folder.parents
    ):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _page_of(keys: list[str]) -> Page:
    """A file that cannot be read is listed without a version. It fails only a model that needs it."""
    page = Page([], [])
    for key in keys:
        try:
            details = os.stat(f"/{key}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
                raise
            if error.errno == errno.EACCES or os.path.lexists(f"/{key}"):
                page.objects.append(StoredObject(key, 0, ""))
            continue
        if stat.S_ISDIR(details.st_mode):
            page.folders.append(f"{key}/")
        elif stat.S_ISREG(details.st_mode):
            etag = ""
            with contextlib.suppress(PermissionError, FileNotFoundError):
                etag = _etag(key, details)
            page.objects.append(StoredObject(key, details.st_size, etag, details.st_mtime))
    return page


def _read_into(key: str, buffer: memoryview, start: int) -> tuple[int, StoredObject, int]:
    """How many bytes came, and afterwards the file's version and its change time, which every write moves."""
    filled = 0
    with _open(key) as file:
        while filled < len(buffer) and (count := os.preadv(file.fileno(), [buffer[filled:]], start + filled)):
            filled += count
        details = os.fstat(file.fileno())
    return filled, StoredObject(key, details.st_size, _etag(key, details)), details.st_ctime_ns


def _etag(key: str, details: os.stat_result) -> str:
    """The same on every node that mounts the file, and for a copy that keeps its time."""
    etag = f"{details.st_mtime_ns:x}"
    if details.st_mtime_ns % 10**9:
        return etag
    # A time in whole seconds is too coarse, or is the constant that a reproducible image gives every file.
    with _open(key) as file:
        ends = (os.pread(file.fileno(), _SAMPLE, at) for at in (0, max(0, details.st_size - _SAMPLE)))
        return f"{etag}-{hashlib.sha256(b''.join(ends)).hexdigest()[:32]}"


def _open(key: str) -> BinaryIO:
    # It must not wait for a writer, should a pipe have taken the file's place.
    return open(f"/{key}", "rb", buffering=0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))


def _explain(error: OSError, location: Location, key: str) -> ModelstageError:
    """A named failure with its remedy, from another look at the file."""
    path, folder = f"/{key}".rstrip("/"), f"/{location.prefix}"
    problem = f"Cannot read {path} as UID {os.getuid()}: {error.strerror}."
    if error.errno == errno.ELOOP:
        reason, problem = Reason.LINK_BROKEN, f"{path} is a loop of symbolic links."
        remedy = "Repair or delete it, or --exclude it."
    elif isinstance(error, PermissionError):
        reason = Reason.ACCESS_DENIED
        remedy = "Let this user or its group read the files and enter their folders; in a pod, set fsGroup."
    elif error.errno == errno.ENAMETOOLONG:
        reason, remedy = Reason.BAD_SOURCE, "Check the path."
    elif error.errno not in _GONE:
        reason, remedy = Reason.STORE_UNAVAILABLE, "Check the volume and the node's log, or raise --timeout."
    elif not os.path.isdir(folder):
        reason, problem = Reason.MODEL_NOT_FOUND, f"{folder} does not exist."
        remedy = "Mount it at that path in every container."
    elif os.path.islink(path) and not os.path.exists(path):
        reason = Reason.LINK_BROKEN
        problem = f"{path} is a symbolic link to {os.path.realpath(path)}, which does not exist."
        remedy = "Mount what it points to (of a Hub cache, blobs/ as well as snapshots/), or --exclude it."
    else:
        reason, problem = Reason.SOURCE_CHANGED, f"{path} was deleted or replaced since it was listed."
        remedy = SOURCE_CHANGED_REMEDY
    code = errno.errorcode.get(error.errno or 0, "")
    return ModelstageError(reason, problem, remedy, uri=location.uri(key), store_code=code)
