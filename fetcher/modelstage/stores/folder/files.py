"""Files seen as objects with versions. These calls block, follow symbolic links, and raise OSError."""

import contextlib
import errno
import hashlib
import os
import stat
from pathlib import Path
from typing import BinaryIO

from modelstage.model.listing import Page, StoredObject
from modelstage.system.sizes import KIB

_SAMPLE = 64 * KIB
_FILE_SYSTEM_FOLDERS = ("lost+found", ".snapshot", ".snapshots", ".zfs")


def names_in(prefix: str) -> list[str]:
    """Without what the file system keeps there for itself, and the kubelet's `..data`."""
    try:
        names = os.listdir(f"/{prefix}")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if name not in _FILE_SYSTEM_FOLDERS and not name.startswith(".."))


def refuse_loop(prefix: str) -> None:
    """The kernel does not notice a link to a folder that holds the link."""
    folder = Path("/", prefix)
    if folder.is_symlink() and any(
        above.resolve().is_relative_to(folder.resolve()) for above in folder.parents
    ):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def page_of(keys: list[str]) -> Page:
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


def read_into(key: str, buffer: memoryview, start: int) -> tuple[int, StoredObject, int]:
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
