"""From the file system's refusal to read, to a named failure with its remedy."""

import errno
import os

from modelstage.errors import ModelstageError, Reason
from modelstage.stores.interface import SOURCE_CHANGED_REMEDY
from modelstage.stores.location import Location

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ESPIPE)


def explain_os_error(error: OSError, location: Location, key: str) -> ModelstageError:
    """This looks at the file again, so it blocks."""
    path = f"/{key}".rstrip("/")
    reason, problem, remedy = _classify(error, path, f"/{location.prefix}")
    code = errno.errorcode.get(error.errno or 0, "")
    return ModelstageError(reason, problem, remedy, uri=location.uri(key), store_code=code)


def _classify(error: OSError, path: str, folder: str) -> tuple[Reason, str, str]:
    failed = f"Cannot read {path} as UID {os.getuid()}: {error.strerror}."
    if error.errno == errno.ELOOP:
        return (
            Reason.LINK_BROKEN,
            f"{path} is a loop of symbolic links.",
            "Repair or delete it, or --exclude it.",
        )
    if isinstance(error, PermissionError):
        remedy = "Let this user or its group read the files and enter their folders; in a pod, set fsGroup."
        return Reason.ACCESS_DENIED, failed, remedy
    if error.errno == errno.ENAMETOOLONG:
        return Reason.BAD_SOURCE, failed, "Check the path."
    if error.errno not in _GONE:
        return Reason.STORE_UNAVAILABLE, failed, "Check the volume and the node's log, or raise --timeout."
    if not os.path.isdir(folder):
        return (
            Reason.MODEL_NOT_FOUND,
            f"{folder} does not exist.",
            "Mount it at that path in every container.",
        )
    if os.path.islink(path) and not os.path.exists(path):
        problem = f"{path} is a symbolic link to {os.path.realpath(path)}, which does not exist."
        remedy = "Mount what it points to (of a Hub cache, blobs/ as well as snapshots/), or --exclude it."
        return Reason.LINK_BROKEN, problem, remedy
    return (
        Reason.SOURCE_CHANGED,
        f"{path} was deleted or replaced since it was listed.",
        SOURCE_CHANGED_REMEDY,
    )
