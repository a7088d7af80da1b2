"""Whether the store is down, and what the node cache keeps so that a start can then do without it."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable
from pathlib import Path

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import CRCS, Check
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import Piece
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.system.files import PRIVATE_FILE
from modelstage.system.tasks import cancel

_SECONDS = 3.0
_TICK = 0.1
# An empty file's name holds a shard's checksum, so it is written whole or not at all. The 1 is its format.
_CHECKSUM = re.compile(rf"\.checksum-1\.({'|'.join(CRCS)}|sha256)\.((?:[0-9a-f]{{2}})+)\.(\d+)")


def is_outage(error: ModelstageError, store: Store) -> bool:
    """A store that throttles has answered, and may hold another revision by now."""
    return error.reason.transient and not store.answering


async def outage_cause(request: Awaitable[object], store: Store) -> str | None:
    """None once the store has answered, however slowly. A refusal is raised."""
    answer, began = asyncio.ensure_future(request), time.monotonic()
    try:
        while not (await asyncio.wait([answer], timeout=_TICK))[0]:
            failure = store.progress.snapshot().failure
            lasting = time.monotonic() - began > _SECONDS
            if lasting and failure and began <= failure.at and is_outage(failure.error, store):
                return failure.problem
        answer.result()
        return None
    except ModelstageError as error:
        if not is_outage(error, store):
            raise
        return error.problem
    finally:
        await cancel(answer)


def report_outage(source: str, cause: str, progress: Progress) -> None:
    progress.went_on_in_outage()
    message = "The store is unreachable, so the model comes from the node cache, unchecked for changes."
    log.warning("store_outage", source=source, cause=cause, message=message)


def keep_checksum(cache: NodeCache, piece: Piece, check: Check) -> None:
    """The store's checksum of this piece's shard."""
    with contextlib.suppress(OSError):  # Then no piece can be written there either.
        _checksum_file(cache, piece, check).touch(PRIVATE_FILE)


def forget_checksum(cache: NodeCache, piece: Piece, check: Check) -> None:
    """It has turned out to be unusable, which a start in an outage could not ask the store."""
    with contextlib.suppress(OSError):
        _checksum_file(cache, piece, check).unlink()


def _checksum_file(cache: NodeCache, piece: Piece, check: Check) -> Path:
    name = f".checksum-1.{check.algorithm}.{check.value.hex()}.{check.part_size}"
    return cache.path / piece.identity / name


def kept_checksum(cache: NodeCache, piece: Piece) -> Check | None:
    for name in sorted(cache.names_in([piece.identity])):
        if found := _CHECKSUM.fullmatch(name):
            return Check(0, piece.stored.size, found[1], bytes.fromhex(found[2]), int(found[3]))
    return None
