"""Packing a cache folder, and unpacking one that need not be what it claims."""

import os
import shutil
import tarfile
from pathlib import Path

from modelstage.model.paths import is_safe
from modelstage.system.sizes import GIB

MAX_ARCHIVE_BYTES = 4 * GIB
_MAX_UNPACKED_BYTES = 16 * GIB
_MAX_FILES = 500_000
_UNNEEDED = {"precompiled_headers", "locks", "__pycache__"}  # A hit reads none of them.


def pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            transient = path.suffix in (".lock", ".tmp") or not _UNNEEDED.isdisjoint(name.parts)
            if path.is_file() and not path.is_symlink() and not transient:
                tar.add(path, str(name))


def unpack(archive: Path, folder: Path) -> None:
    """Into a new folder, and plain files only, so that no link can lead a later entry outside."""
    room = min(_MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free // 2)
    with tarfile.open(archive, "r:gz") as tar:
        for count, member in enumerate(tar):
            content = tar.extractfile(member) if member.isreg() and is_safe(member.name) else None
            if content is None:
                raise ValueError(f"{member.name!r} is not a plain file inside the cache")
            if (room := room - member.size) < 0 or count >= _MAX_FILES:
                raise ValueError("it unpacks to more than there is room for")
            target = folder / member.name
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as file:
                shutil.copyfileobj(content, file)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)
            os.utime(target, (member.mtime, member.mtime))  # Build tools compare these.
