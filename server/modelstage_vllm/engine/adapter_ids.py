"""Keeps adapters apart in vLLM, which finds their weights by id, and cached prefixes by name and path."""

import hashlib
import itertools
import threading

from modelstage.errors import ModelstageError, Reason
from modelstage.staged import StagedModel

# vLLM keeps ids in 32 signed bits. Its own adapters, and most people's, count from 1.
_CHOSEN_IDS = range(2**30, 2**31)

_lock = threading.Lock()
_revisions: dict[str, list[str]] = {}
_holders: dict[int, tuple[str, str, str]] = {}


def identify(name: str, staged: StagedModel, given_id: int | None) -> tuple[int, str]:
    """The id and the path for a request. A chosen id is a hash, so that other processes choose alike."""
    with _lock:
        path = _path_of_revision(staged)
        adapter = (name, path, staged.revision)
        number = _free_id(adapter) if given_id is None else given_id
        if (holder := _holders.get(number, adapter))[1:] != adapter[1:]:
            problem = f"lora_id {number} was given to {holder[0]!r}, which vLLM would take for this {name!r}."
            raise ModelstageError(Reason.BAD_SETTING, problem, "Leave lora_id out, or give a new one.")
        _holders[number] = adapter
        return number, path


def _path_of_revision(staged: StagedModel) -> str:
    """A new revision is staged in the folder of the last, so it gets another spelling of that path."""
    seen = _revisions.setdefault(str(staged.path), [])
    if staged.revision not in seen:
        seen.append(staged.revision)
    return str(staged.path) + "/." * seen.index(staged.revision)


def _free_id(adapter: tuple[str, str, str]) -> int:
    digests = (hashlib.sha256(repr((adapter, attempt)).encode()).digest() for attempt in itertools.count())
    numbers = (_CHOSEN_IDS[int.from_bytes(digest) % len(_CHOSEN_IDS)] for digest in digests)
    return next(number for number in numbers if _holders.get(number, adapter) == adapter)
