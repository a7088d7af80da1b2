"""From a key's name to a path that stays inside the destination."""

import re

from modelstage.errors import ModelstageError, Reason

MANIFEST_NAME = "modelstage.json"
DIGEST_LIST = "modelstage.digests.json"
SIGNATURE = "model.sig"
EVIDENCE_FILES = (DIGEST_LIST, SIGNATURE)
"""They are staged like any small file, but describe the model and are no part of its digest."""
WORK_FOLDER = ".modelstage"
JOURNAL = f"{WORK_FOLDER}/owned.json"
_MAX_NAME_BYTES = 255
_NO_FILE_NAME = re.compile("[\\0\\ud800-\\udfff]")  # A name that is not UTF-8 arrives as surrogates.


def is_safe(path: str) -> bool:
    """Whether the relative path names a file below its folder, in exactly one way."""
    return not _NO_FILE_NAME.search(path) and all(
        part not in ("", ".", "..") and len(part.encode()) <= _MAX_NAME_BYTES for part in path.split("/")
    )


def is_ours(path: str) -> bool:
    return path.split("/")[0] in (MANIFEST_NAME, WORK_FOLDER)


def folders_of(path: str) -> list[str]:
    """The folders that the path lies in, outermost first, each with its slash."""
    return [path[: slash.end()] for slash in re.finditer("/", path)]


def check_paths(paths: set[str]) -> None:
    for path in sorted(paths):
        if not is_safe(path):
            raise _unsafe(f"The key {path!r} cannot be a file inside the destination.", path)
        if parent := next((folder[:-1] for folder in folders_of(path) if folder[:-1] in paths), None):
            raise _unsafe(f"The key {parent!r} is both a file and the folder of {path!r}.", path)


def _unsafe(problem: str, path: str) -> ModelstageError:
    return ModelstageError(Reason.KEY_UNSAFE, problem, "Rename or delete it, or --exclude it.", path=path)
