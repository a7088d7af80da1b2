"""The progress bar on a terminal."""

import asyncio
import sys

from modelstage.status.progress import Progress
from modelstage.status.summary import FAILED, Status, summarise
from modelstage.system.sizes import format_size

_BAR_WIDTH = 24


async def draw_progress_bar(progress: Progress) -> None:
    shown = ""
    try:
        while True:
            if (line := _bar(summarise(progress.all_records()))) != shown:
                shown = line
                print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            await asyncio.sleep(0.1)
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _bar(status: Status) -> str:
    if status.phase == "loading":
        filled = round(status.progress * _BAR_WIDTH)
        eta = "" if status.eta_seconds is None else f", {status.eta_seconds:.0f} s left"
        amount = f"{format_size(status.loaded_bytes)} of {format_size(status.expected_bytes)}"
        return f"loading [{'#' * filled:-<{_BAR_WIDTH}}] {amount}{eta} "
    if status.phase in ("staged", "booting", "warming", "serving", FAILED):
        return ""  # vLLM has the terminal.
    return f"{status.phase}: {format_size(status.fetch_bytes)} read "
