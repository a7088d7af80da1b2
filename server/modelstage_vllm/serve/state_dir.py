"""The supervisor's state directory: the pod's if there is one, else its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import FETCHER, read_records, record_path
from modelstage.system.files import is_writable, make_folder, remove_abandoned, temporary_folder

_PREFIX = "modelstage-serve-"
_MEMORY = Path("/dev/shm")


@contextlib.contextmanager
def state_directory(wanted: Path | None) -> Iterator[Path | None]:
    remove_abandoned(_MEMORY, _PREFIX)  # A supervisor that was killed leaves its head start there.
    if wanted:
        with contextlib.suppress(OSError):
            make_folder(wanted)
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


def forget_earlier_run(progress: Progress, keep: str = "") -> None:
    """Keep the counters of the processes that ran before, and drop their phases and failures."""
    for name, record in read_records(progress.state_dir).items():
        if name not in (FETCHER, keep) and progress.state_dir:
            progress.inherit(record)
            with contextlib.suppress(OSError):
                record_path(progress.state_dir, name).unlink()
