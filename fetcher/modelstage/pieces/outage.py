"""Tells an outage from a refusal, quickly, for a start that the node cache could serve alone."""

import asyncio
from collections.abc import Awaitable

from modelstage.errors import ModelstageError
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.system.tasks import cancel

_SECONDS = 3.0
_TICKS = 30


async def is_outage(request: Awaitable[object], source: str, progress: Progress) -> bool:
    """Whether the store failed to answer in time, which is then reported. A refusal is raised."""
    if cause := await outage_cause(request, progress):
        report_outage(source, cause, progress)
    return bool(cause)


async def outage_cause(request: Awaitable[object], progress: Progress) -> str | None:
    """None if the store answered in time. A refusal is raised."""
    answer = asyncio.ensure_future(request)
    try:
        # In ticks, so that the time a busy node takes to set up the client is not held against the store.
        for _ in range(_TICKS):
            await asyncio.wait([answer], timeout=_SECONDS / _TICKS)
            if answer.done():
                answer.result()
                return None
    except ModelstageError as error:
        if not error.reason.transient:
            raise
        return error.problem
    finally:
        await cancel(answer)
    failure = progress.snapshot().failure
    return failure.problem if failure else f"It gave no answer in {_SECONDS:.0f} s."


def report_outage(source: str, cause: str, progress: Progress) -> None:
    progress.went_on_in_outage()
    message = "The store is unreachable, so the model comes from the node cache, unchecked for changes."
    log.warning("store_outage", source=source, cause=cause, message=message)
