"""Remembers why an adapter could not be had, so that a client that insists does not download it each time."""

import time
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import Page
from modelstage.status.logs import log
from modelstage_vllm.adapters.catalog import FRESH_SECONDS

KEPT_SECONDS = 60.0
"""How long a refusal holds while the folder stays the same. Bytes may have been damaged only on their way."""
_UNSETTLED = (Reason.SOURCE_CHANGED, Reason.REVISION_MISMATCH, Reason.UPLOAD_UNFINISHED)


def is_refusal(error: ModelstageError) -> bool:
    """Whether the adapter itself is at fault, rather than the store, the disk or the moment."""
    return error.reason.about_the_model and error.reason not in _UNSETTLED


@dataclass
class _Outcome:
    """An error, the files that it was about, when it arose, and when they were last seen unchanged."""

    error: ModelstageError
    page: Page | None
    at: float
    confirmed: float


class Refusals:
    """By name. Only names that the store has listed come here, so clients cannot make it grow."""

    def __init__(self) -> None:
        self._outcomes: dict[str, _Outcome] = {}

    def remember(self, name: str, page: Page | None, error: ModelstageError) -> ModelstageError:
        """`page` is the folder's listing, where there is one. Returns the error, to be raised."""
        refused, now = is_refusal(error), time.monotonic()
        event = "adapter_refused" if refused else "adapter_failed"
        log.warning(event, adapter=name, reason=error.reason.slug, message=error.message)
        self._outcomes = {key: old for key, old in self._outcomes.items() if now - old.at < KEPT_SECONDS}
        # A copy, since a traceback would keep the adapter's headers alive.
        self._outcomes[name] = _Outcome(error.replace(), page if refused else None, now, now)
        return error

    def repeat(self, name: str, page: Page | None = None) -> None:
        """Raises the last error if it is fresh, or if it is a refusal of the very files in `page`."""
        if not (last := self._outcomes.get(name)):
            return
        now = time.monotonic()
        if page and page == last.page and now - last.at < KEPT_SECONDS:
            last.confirmed = now
        if now - last.confirmed < FRESH_SECONDS:
            raise last.error.replace()
