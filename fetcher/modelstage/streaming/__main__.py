"""Becomes a reader: SCHEME LISTENER PLAN STARTER. The second and the third are descriptors.

The starter writes the plan while this imports the store's client, and then a byte to stdin.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import sys

from modelstage.stores.factory import store_class
from modelstage.stores.location import Location
from modelstage.streaming.plan import Plan
from modelstage.streaming.reader import Reader
from modelstage.system.resources import raise_file_limit


async def _run(plan: Plan, listener: int, starter: int) -> None:
    await Reader(plan, starter).run(socket.socket(fileno=listener))
    os._exit(0)


def main(scheme: str, listener: str, plan: str, starter: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's Ctrl-C is for the ranks, which it follows.
    raise_file_limit()
    gc.disable()
    store_class(Location(scheme, "", ""))
    if os.read(0, 1):  # Else the starter has failed.
        with open(int(plan), "rb") as file:
            file.seek(0)
            made = pickle.load(file)
        gc.freeze()
        gc.enable()
        asyncio.run(_run(made, int(listener), int(starter)))


if __name__ == "__main__":
    main(*sys.argv[1:])
