"""The supervisor's state directory: the pod's if there is one, else its own."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import FETCHER, read_records, record_path
from modelstage.system.files import make_folder, try_lock

_PREFIX = "modelstage-serve-"
_NEW_FOR_SECONDS = 5.0  # Its maker may not have locked it yet.


@contextlib.contextmanager
def state_directory(wanted: Path | None) -> Iterator[Path | None]:
    if wanted:
        with contextlib.suppress(OSError):
            make_folder(wanted)
        if wanted.is_dir() and os.access(wanted, os.W_OK):
            yield wanted
            return
        log.warning("state_dir_unwritable", state_dir=wanted)
    for parent in ("/dev/shm", None):  # Memory first, so that head start can use it.
        try:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        except OSError:
            continue
        try:
            with try_lock(folder):
                _remove_abandoned(folder.parent)
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return
    yield None


def forget_earlier_run(progress: Progress, keep: str = "") -> None:
    """Keep the counters of the processes that ran before, and drop their phases and failures."""
    for name, record in read_records(progress.state_dir).items():
        if name not in (FETCHER, keep) and progress.state_dir:
            progress.inherit(record)
            with contextlib.suppress(OSError):
                record_path(progress.state_dir, name).unlink()


def _remove_abandoned(parent: Path) -> None:
    """A supervisor that was killed leaves its head start behind, in memory."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), try_lock(folder) as abandoned:
            details = folder.lstat()
            if (
                abandoned
                and details.st_uid == os.getuid()
                and time.time() - details.st_mtime > _NEW_FOR_SECONDS
            ):
                shutil.rmtree(folder)
