"""The supervisor's state directory: the pod's if there is one, else its own."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import FETCHER, lock_path, read_records, record_path
from modelstage.system.files import (
    PRIVATE_FOLDER,
    is_writable,
    make_folder,
    remove_abandoned,
    temporary_folder,
    try_lock,
)

_PREFIX = "modelstage-serve-"
_MEMORY = Path("/dev/shm")
_LOCK_PAUSES = (0.001, 0.01, 0.1)  # A reader holds the lock for a moment, to see whether it is free.


@contextlib.contextmanager
def state_directory(wanted: Path | None) -> Iterator[Path | None]:
    remove_abandoned(_MEMORY, _PREFIX)  # A supervisor that was killed leaves its head start there.
    if wanted:
        with contextlib.suppress(OSError):
            make_folder(wanted, PRIVATE_FOLDER)
        if wanted.is_dir() and is_writable(wanted):
            yield wanted
            return
        log.warning("state_dir_unwritable", state_dir=wanted)
    for parent in (_MEMORY, None):  # Memory first, so that head start can use it.
        with contextlib.ExitStack() as cleanup:
            try:
                folder = cleanup.enter_context(temporary_folder(parent, _PREFIX))
            except OSError:
                continue
            remove_abandoned(folder.parent, _PREFIX)
            yield folder
            return
    yield None


@contextlib.contextmanager
def showing_life(progress: Progress) -> Iterator[None]:
    """Holds a lock, by which a sidecar can tell that the server has ended even if it was killed."""
    with contextlib.ExitStack() as held:
        for pause in _LOCK_PAUSES if progress.state_dir else ():
            assert progress.state_dir
            with contextlib.suppress(OSError):
                make_folder(lock := lock_path(progress.state_dir, progress.name), PRIVATE_FOLDER)
                if held.enter_context(try_lock(lock)):
                    progress.holds_its_lock()
                    break
                time.sleep(pause)
        yield


def forget_earlier_run(progress: Progress, keep: str = "") -> None:
    """Keep the counters of the processes that ran before, and drop their phases and failures."""
    for name, record in read_records(progress.state_dir).items():
        if name not in (FETCHER, keep) and progress.state_dir:
            progress.inherit(record)
            if name == progress.name:
                progress.is_a_restart()
            with contextlib.suppress(OSError):
                record_path(progress.state_dir, name).unlink()
