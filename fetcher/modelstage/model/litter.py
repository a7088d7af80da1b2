"""What download, sync and archive tools leave in a folder, known by its name."""

import re
from typing import Literal, NamedTuple

UNFINISHED = "left by an unfinished download"
UNPACK = "Unpack it, and upload the files themselves: an archive cannot be streamed."

Trace = Literal["control", "partial", "temporary"]

_TOOL_FOLDER = re.compile(r"(?:^|/)(\.+[^/.][^/]*|@eaDir|_temporary|#recycle|\$RECYCLE\.BIN)/")
_ARCHIVE = re.compile(r".*\.(tar|tgz|zip|7z|rar|safetensors\.(gz|zst|xz|bz2))(\.[\w.-]+)?", re.IGNORECASE)
_TRACES: dict[Trace, re.Pattern[str]] = {
    "control": re.compile(
        r"(.+)\.(?:aria2|aria2__temp|lftp-pget-status)|(.+\.(?:safetensors|bin|json|model))\.st"
    ),
    "partial": re.compile(
        r"(.+?\.\w+?)(?:_\.gstmp|(?:\.[0-9a-f]{8,64})?"
        r"\.(?:part|part\.minio|partial|filepart|incomplete|(?:cr|op)?download|downloading|!qB|!ut))"
    ),
    # The AWS CLI appends eight hex digits. rsync hides the file, and appends six characters.
    "temporary": re.compile(
        r"(.+\.\w+)\.(?:te?mp|[0-9a-fA-F]{8})|\.(.+\.(?:safetensors|bin|json))\.[0-9A-Za-z]{6}"
    ),
}


class Download(NamedTuple):
    """A control file lies beside its target until that is whole. The other traces become their target."""

    trace: Trace
    target: str


def download_of(path: str) -> Download | None:
    folder, slash, name = path.rpartition("/")
    for trace, pattern in _TRACES.items():
        if match := pattern.fullmatch(name):
            return Download(trace, folder + slash + match[match.lastindex or 0])
    return None


def tool_folder(path: str) -> str | None:
    """The outermost hidden folder on the path, with its slash."""
    match = _TOOL_FOLDER.search(path)
    return path[: match.end()] if match else None


def is_archive(path: str) -> bool:
    return bool(_ARCHIVE.fullmatch(path))
