"""What download, sync and archive tools leave in a folder, known by its name."""

import re

UNFINISHED = "left by an unfinished download"
UNPACK = "Unpack it, and upload the files themselves: an archive cannot be streamed."

_TOOL_FOLDER = re.compile(r"(?:^|/)(\.+[^/.][^/]*|@eaDir|_temporary|#recycle|\$RECYCLE\.BIN)/")
_ARCHIVE = re.compile(r".*\.(tar|tgz|zip|7z|rar|safetensors\.(gz|zst|xz|bz2))(\.[\w.-]+)?", re.IGNORECASE)
# A control file lies beside its target until that is whole.
CONTROL_FILE = re.compile(
    r"(.+)\.(?:aria2|aria2__temp|lftp-pget-status)|(.+\.(?:safetensors|bin|json|model))\.st"
)
# These become their target. The AWS CLI appends eight hex digits, and rsync six characters to a hidden name.
_PARTIAL_FILE = re.compile(
    r"(.+?\.\w+?)(?:_\.gstmp|(?:\.[0-9a-f]{8,64})?"
    r"\.(?:part|part\.minio|partial|filepart|incomplete|(?:cr|op)?download|downloading|!qB|!ut))"
    r"|(.+\.\w+)\.(?:te?mp|[0-9a-fA-F]{8})|\.(.+\.(?:safetensors|bin|json))\.[0-9A-Za-z]{6}"
)


def download_of(path: str) -> str | None:
    """The file whose download has left this one."""
    folder, slash, name = path.rpartition("/")
    match = CONTROL_FILE.fullmatch(name) or _PARTIAL_FILE.fullmatch(name)
    return match and folder + slash + match[match.lastindex or 0]


def tool_folder(path: str) -> str | None:
    """The outermost hidden folder on the path, with its slash."""
    match = _TOOL_FOLDER.search(path)
    return path[: match.end()] if match else None


def is_archive(path: str) -> bool:
    return bool(_ARCHIVE.fullmatch(path))
