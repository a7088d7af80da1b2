"""A node without an API server, which therefore cannot say when its group has begun to serve."""

import asyncio
import contextlib

from modelstage.progress import Progress
from modelstage.status import summarise
from modelstage_vllm.launcher.flags import Flags

_TICK = 1.0


async def follow_leader(flags: Flags, progress: Progress) -> None:
    """Enter `serving` once our ranks have loaded and the leader's port is open."""
    host = flags.value("master-addr") or flags.value("data-parallel-address") or "127.0.0.1"
    port = flags.value("port") or "8000"
    while True:
        await asyncio.sleep(_TICK)
        if summarise(progress.everyone()).phase == "warming":
            with contextlib.suppress(OSError):
                _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _TICK)
                writer.close()
                progress.enter("serving")
                return
