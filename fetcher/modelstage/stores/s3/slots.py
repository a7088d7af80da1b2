"""How many requests may be under way at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from modelstage.system.descriptors import free_descriptors

MAX_CONNECTIONS = 64
_FEWEST = 4  # A store that fails a share of all requests is not helped by going lower.
_DESCRIPTORS_PER_SLOT = 4  # One is its connection. The rest are left for files, and for other stores.


class Slots:
    """They halve when the store throttles, and grow back by one for each round of requests that end."""

    def __init__(self) -> None:
        self._most = max(1, min(MAX_CONNECTIONS, free_descriptors() // _DESCRIPTORS_PER_SLOT))
        self._allowed = float(self._most)
        self._taken = 0
        self._halvings = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[Callable[[], None]]:
        """Wait for a slot. Call what this yields each time that the store throttles the request."""
        async with self._queue:
            while self._taken >= int(self._allowed):
                self._freed.clear()
                await self._freed.wait()
            self._taken += 1
        seen = self._halvings

        def throttled() -> None:
            nonlocal seen
            if seen == self._halvings:  # Requests that are refused together count once.
                self._halvings += 1
                self._allowed = max(min(_FEWEST, self._most), self._allowed / 2)
            seen = self._halvings

        try:
            yield throttled
        finally:
            self._taken -= 1
            self._allowed = min(self._most, self._allowed + 1 / self._allowed)
            self._freed.set()
