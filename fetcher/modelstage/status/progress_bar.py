"""The one progress bar of a command, on a terminal."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from modelstage.status.logs import is_terminal, screen
from modelstage.status.summary import Status
from modelstage.system.sizes import MIB, format_duration, format_size
from modelstage.system.tasks import cancel

_WIDEST_BAR, _NARROWEST_BAR = 24, 8
_SPARE_COLUMNS = 3  # For the cursor and the echo of Ctrl-C. A line that has wrapped cannot be erased.
_DRAW_SECONDS = 0.1
_PLAIN_SECONDS = 10.0


@dataclass(frozen=True)
class Bar:
    """How far some work has got. Without a `fraction`, its end is not known."""

    label: str
    fraction: float | None = None
    total_bytes: int = 0
    rate: float | None = None
    seconds_left: float | None = None

    @classmethod
    def of_bytes(cls, label: str, done: int, total: int, *, began: float, had: int = 0) -> "Bar":
        """`had` bytes were done at `began`, on the monotonic clock."""
        if done - had < MIB:  # The small files come first, and would promise hours.
            return cls(label, done / max(1, total), total)
        rate = (done - had) / (time.monotonic() - began)
        return cls(label, done / total, total, rate, max(0, total - done) / rate)

    @classmethod
    def of_start(cls, status: Status) -> "Bar | None":
        """None while no bytes are on their way."""
        if status.phase in ("listing", "validating", "staging"):
            return cls(f"{status.phase}: {format_size(status.fetch_bytes)} read")
        if status.phase == "loading" or (status.phase in ("checking", "booting") and status.progress > 0):
            return cls(status.phase, status.progress, status.expected_bytes, seconds_left=status.eta_seconds)
        return None

    def text(self, columns: int) -> str:
        """As much as fits. The rate goes first, then the size, the estimate and the bar itself."""
        if self.fraction is None:
            return self.label[:columns]
        fraction = min(1.0, self.fraction)
        percent = f"{int(fraction * 100):>3}%"
        size = f" of {format_size(self.total_bytes)}" if self.total_bytes else ""
        rate = f", {format_size(self.rate)}/s" if self.rate else ""
        left = f", {format_duration(self.seconds_left)} left" if self.seconds_left else ""
        # By the columns alone, or the bar would change its length as the numbers do.
        width = min(_WIDEST_BAR, max(_NARROWEST_BAR, columns // 4))
        start = f"{self.label} [{'#' * int(fraction * width):-<{width}}] {percent}"
        for details in (size + rate + left, size + left, left, ""):
            if len(start + details) <= columns:
                return start + details
        return f"{self.label[: max(0, columns - len(percent) - 1)]} {percent}"[:columns]


Describe = Callable[[], Bar | None]
_under_way: list[Describe] = []


@contextlib.asynccontextmanager
async def progress_bar(describe: Describe) -> AsyncIterator[None]:
    """Keep the bar current. Within another such block, this takes that one's place."""
    if not is_terminal():
        yield
        return
    _under_way.append(describe)
    drawing = asyncio.create_task(_draw(describe) if screen.draws else _write_now_and_then(describe))
    try:
        yield
    finally:
        _under_way.remove(describe)
        await cancel(drawing)
        screen.draw("")


async def _draw(describe: Describe) -> None:
    while True:
        if _under_way[-1:] == [describe]:
            bar = describe()
            screen.draw(bar.text(max(1, screen.columns - _SPARE_COLUMNS)) if bar else "")
        await asyncio.sleep(_DRAW_SECONDS)


async def _write_now_and_then(describe: Describe) -> None:
    """For a terminal that cannot redraw a line, or that other programs write to."""
    last = None
    while True:
        await asyncio.sleep(_PLAIN_SECONDS)
        if _under_way[-1:] == [describe] and (bar := describe()) and bar != last:
            screen.write((last := bar).text(screen.columns - 1))
