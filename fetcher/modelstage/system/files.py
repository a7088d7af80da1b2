"""Writing to a shared volume: whole files, with modes that do not depend on the umask, under a lock."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# A server reads a staged directory under any UID. On OpenShift, the next writer shares only our group.
FILE_MODE, FOLDER_MODE = 0o664, 0o775
# For caches and state, which hold weights or code, or steer a server.
PRIVATE_FILE, PRIVATE_FOLDER = 0o660, 0o2770
TEMPORARY_SUFFIX = ".tmp"


def is_writable(path: Path) -> bool:
    """For this process as it runs: without `effective_ids`, its capabilities would not count."""
    return os.access(path, os.W_OK, effective_ids=True)


def make_folder(path: Path, mode: int = FOLDER_MODE) -> None:
    """A folder that exists keeps its mode."""
    if path.is_dir():
        return
    make_folder(path.parent)
    try:
        path.mkdir(mode)
    except FileExistsError:
        if not path.is_dir():
            raise
    else:
        add_permissions(path, mode)


def make_shared_folder(path: Path) -> None:
    """With its parent's group and permissions from its first moment, but closed to all other users."""
    if path.is_dir():
        if path.stat().st_mode & stat.S_IRWXO:  # Up to 0.2.0 it was left open.
            with contextlib.suppress(OSError):
                add_permissions(path, 0)
        return
    unfinished = Path(tempfile.mkdtemp(prefix=".", suffix=TEMPORARY_SUFFIX, dir=path.parent))
    try:
        with contextlib.suppress(PermissionError):  # We may not be in that group.
            os.chown(unfinished, -1, path.parent.stat().st_gid)
        add_permissions(unfinished, path.parent.stat().st_mode & PRIVATE_FOLDER | stat.S_ISGID)
        unfinished.rename(path)
    except OSError:
        unfinished.rmdir()
        if not path.is_dir():
            raise


def make_private_folder(path: Path) -> None:
    """Our own folder in one that the user names, which may be missing, or open to everybody."""
    make_folder(path.parent, PRIVATE_FOLDER)
    make_shared_folder(path)


def add_permissions(path: Path, mode: int = FILE_MODE) -> None:
    """Users outside its group keep only what `mode` gives them."""
    try:
        path.chmod(path.stat().st_mode & ~stat.S_IRWXO | mode)
    except OSError as error:
        # Some network volumes fix modes at mount time.
        if error.errno not in (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS):
            raise


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None, mode: int = FILE_MODE) -> Iterator[BinaryIO]:
    """Write the file so that a reader sees the old content or the new, never a part."""
    temporary = (scratch or path.parent) / f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
    try:
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
        add_permissions(temporary, mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(
    path: Path, data: bytes, *, scratch: Path | None = None, durable: bool = False, mode: int = FILE_MODE
) -> None:
    with replacing(path, scratch, mode) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def try_to_remove(*paths: Path) -> None:
    """For files that others may remove too, or that may not be ours to remove."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Not every file system can sync a folder.
            raise
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def try_lock(folder: Path, *, shared: bool = False) -> Iterator[bool]:
    """Lock the folder itself, which also works on a read-only mount. A process's death frees it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def temporary_folder(parent: Path | None, prefix: str) -> Iterator[Path]:
    """A new folder that is locked before anything is put in it, so that `remove_abandoned` spares it."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with try_lock(folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the temporary folders of killed processes. An empty one may be so new that it has no lock."""
    for folder in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                with try_lock(folder) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder, ignore_errors=True)
