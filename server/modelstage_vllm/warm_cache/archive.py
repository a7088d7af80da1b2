"""Packing and unpacking a cache folder."""

import shutil
import tarfile
import threading
from pathlib import Path

from modelstage.model.paths import is_safe
from modelstage.system.sizes import GIB, KIB

MAX_ARCHIVE_BYTES = 4 * GIB
_MAX_UNPACKED_BYTES = 16 * GIB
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
    """Into a new folder. Plain files with plain names are safe where Python has no data filter."""
    room = min(_MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free // 2)
    with tarfile.open(archive, "r:gz") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        for member in tar:
            check_stop(stop)
            if not (member.isreg() and is_safe(member.name) and member.size >= 0):
                raise ValueError(f"{member.name!r} is not a plain file inside the cache")
            if (room := room - member.size - _DISK_BLOCK) < 0:
                raise ValueError("it unpacks to more than there is room for")
            member.mode = member.mode & 0o110 | 0o640
            tar.extract(member, folder)


def check_stop(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise TimeoutError("the restore was called off")
