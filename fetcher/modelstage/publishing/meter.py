"""How far a push or a seal has got: a bar on a terminal, and elsewhere an occasional log line."""

import asyncio
import contextlib
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator

from modelstage.status.logs import log
from modelstage.system.sizes import format_size
from modelstage.system.tasks import cancel

_BAR_WIDTH = 24
_DRAW_SECONDS = 0.1
_LOG_SECONDS = 10.0


class Meter:
    """Counts by file, so that one which is read again is not counted twice."""

    def __init__(self, verb: str, total: int) -> None:
        self._verb = verb
        self._total = total
        self._done = 0
        self._by_path = Counter[str]()
        self._began = time.monotonic()

    def restart(self, path: str) -> None:
        self._done -= self._by_path.pop(path, 0)

    def advance(self, path: str, count: int) -> None:
        self._by_path[path] += count
        self._done += count

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._draw() if sys.stderr.isatty() else self._log())
        try:
            yield
        finally:
            await cancel(task)

    async def _log(self) -> None:
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            log.info(self._verb, done_bytes=self._done, total_bytes=self._total)

    async def _draw(self) -> None:
        try:
            while True:
                print(f"\r\x1b[K{self._bar()}", end="", file=sys.stderr, flush=True)
                await asyncio.sleep(_DRAW_SECONDS)
        finally:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _bar(self) -> str:
        filled = self._done * _BAR_WIDTH // max(1, self._total)
        line = f"{self._verb} [{'#' * filled:-<{_BAR_WIDTH}}] {format_size(self._done)} of "
        line += format_size(self._total)
        if self._done:
            rate = self._done / (time.monotonic() - self._began)
            line += f", {format_size(rate)}/s, {(self._total - self._done) / rate:.0f} s left"
        return f"{line} "
