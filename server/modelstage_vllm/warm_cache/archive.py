"""Packing a cache folder, and unpacking one that need not be what it claims."""

import gzip
import os
import shutil
import tarfile
import threading
from pathlib import Path
from typing import Any

from modelstage.model.paths import is_safe
from modelstage.system.sizes import GIB, KIB

MAX_ARCHIVE_BYTES = 4 * GIB
_MAX_UNPACKED_BYTES = 16 * GIB
_MAX_ENTRIES = 500_000  # Files and folders.
_MAX_DEPTH = 64
_MAX_HEADER_BYTES = 4 * KIB  # For one file. tarfile reads them whole, and may parse them in quadratic time.
_DISK_BLOCK = 4 * KIB
_UNNEEDED = {"precompiled_headers", "locks", "__pycache__"}  # A hit reads none of them.


def pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            transient = path.suffix in (".lock", ".tmp") or not _UNNEEDED.isdisjoint(name.parts)
            if path.is_file() and not path.is_symlink() and not transient:
                tar.add(path, str(name))


def unpack(archive: Path, folder: Path, stop: threading.Event | None = None) -> None:
    """Into a new folder, and plain files only, so that no link can lead a later entry outside."""
    room, entries = min(_MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free // 2), 0
    with archive.open("rb") as raw:
        # Both sides of gzip are metered, since it can read without end and yield nothing.
        compressed: Any = _Metered(raw, 2 * MAX_ARCHIVE_BYTES, stop)
        stream: Any = _Metered(gzip.GzipFile(fileobj=compressed, mode="rb"), _MAX_HEADER_BYTES, stop)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                content = tar.extractfile(member) if _is_plain(member) and not tar.pax_headers else None
                if content is None:
                    raise ValueError(f"{member.name!r} is not a plain file inside the cache")
                target = folder / member.name
                new = 1 + next(n for n, parent in enumerate(target.parents) if parent.exists())
                room, entries = room - member.size - new * _DISK_BLOCK, entries + new
                if room < 0 or entries > _MAX_ENTRIES:
                    raise ValueError("it unpacks to more than there is room for")
                target.parent.mkdir(parents=True, exist_ok=True)
                stream.allowance = member.size
                with target.open("xb") as file:
                    shutil.copyfileobj(content, file)
                stream.allowance = _MAX_HEADER_BYTES
                target.chmod(0o755 if member.mode & 0o100 else 0o644)
                os.utime(target, (member.mtime, member.mtime))  # Build tools compare these.


def check_stop(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise TimeoutError("the restore was called off")


def _is_plain(member: tarfile.TarInfo) -> bool:
    whole = member.isreg() and not member.issparse() and member.size >= 0
    return whole and is_safe(member.name) and member.name.count("/") < _MAX_DEPTH


class _Metered:
    """A file that moves only forwards, by no more than its allowance, and not at all once `stop` is set."""

    def __init__(self, file: Any, allowance: int, stop: threading.Event | None) -> None:
        self.allowance = allowance
        self._file = file
        self._stop = stop

    def read(self, size: int) -> Any:
        self._spend(size)
        return self._file.read(size)

    def seek(self, position: int) -> Any:
        self._spend(position - self.tell())
        return self._file.seek(position)

    def tell(self) -> Any:
        return self._file.tell()

    def seekable(self) -> bool:
        return True

    def _spend(self, size: int) -> None:
        check_stop(self._stop)
        if not 0 <= size <= self.allowance:
            raise ValueError("a header in the archive is too long, or gives a false size")
        self.allowance -= size
