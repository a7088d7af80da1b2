"""Becomes a reader, with the store's scheme and the starter's process ID as arguments.

It imports the store's client while the starter makes the plan. stdin is a socket, which then brings the
descriptors of the listening socket and of the plan.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import sys

from modelstage.status.logs import screen
from modelstage.stores.factory import store_class
from modelstage.stores.location import Location
from modelstage.streaming.plan import Plan
from modelstage.streaming.reader import Reader
from modelstage.system.resources import raise_file_limit


async def _run(plan: Plan, listener: int, starter: int) -> None:
    await Reader(plan, starter).run(socket.socket(fileno=listener))
    os._exit(0)


def main(scheme: str, starter: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's Ctrl-C is for the ranks, which it follows.
    screen.claim()  # Its warnings must erase the starter's progress bar.
    raise_file_limit()
    gc.disable()
    store_class(Location(scheme, "", ""))
    if descriptors := socket.recv_fds(socket.socket(fileno=os.dup(0)), 1, 2)[1]:  # Else the starter has gone.
        listener, plan = descriptors
        with open(plan, "rb") as file:
            file.seek(0)
            made = pickle.load(file)
        gc.freeze()
        gc.enable()
        asyncio.run(_run(made, listener, int(starter)))


if __name__ == "__main__":
    main(*sys.argv[1:])
