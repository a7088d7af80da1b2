"""Runs our own client for a reader. It is slower than the streamer, but ties each read to a version.

`downloads` describes the lines on stdin and stdout.
"""

import asyncio
import json
import logging
import mmap
import os
import sys

import msgspec

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.status.progress import Progress
from modelstage.status.records import Failure
from modelstage.stores.factory import open_store
from modelstage.stores.location import Connection, Location
from modelstage.streaming.streamer_process import end_with_parent

_BEAT_SECONDS = 0.25


def _say(**line: object) -> None:
    print(msgspec.json.encode(line).decode(), flush=True)


class _Reports(Progress):
    """Tells the reader of each retry."""

    def retried(self, error: ModelstageError) -> None:
        _say(error=Failure.of(error, final=False))


async def main() -> None:
    end_with_parent()
    logging.disable()  # The reader logs what it is told.
    lines = asyncio.StreamReader(1 << 24)  # The connection has certificates.
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    setup, progress = json.loads(await lines.readline()), _Reports()
    window = memoryview(mmap.mmap(setup["window"], 0))
    where = msgspec.convert(setup["store"], tuple[Location, Connection, float])

    async def read(address: int, key: str, offset: int, size: int, stored: object) -> None:
        try:
            buffer = window[address : address + size]
            await store.read_into(msgspec.convert(stored, StoredObject), buffer, offset)
        except ModelstageError as error:
            _say(address=address, error=Failure.of(error))
        else:
            _say(address=address, failure=None)

    async def beat() -> None:
        counted = 0
        while True:
            before, counted = counted, progress.snapshot().fetch_bytes
            _say(received=counted - before)
            await asyncio.sleep(_BEAT_SECONDS)

    async with open_store(*where, progress) as store, asyncio.TaskGroup() as tasks:
        tasks.create_task(beat())
        async for line in lines:
            tasks.create_task(read(*json.loads(line)))
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
