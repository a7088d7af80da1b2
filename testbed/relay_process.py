"""The relay in a process of its own, so that it shares no interpreter lock with what is measured.

python -m testbed.relay_process http://127.0.0.1:9000 --port 9001 --rate 50e6 --latency 0.02
"""

import argparse
import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator

from testbed.link import Link
from testbed.process import ROOT, Process, free_port, http, wait_until
from testbed.relay import Relay
from testbed.stores import Store


@contextlib.contextmanager
def behind_link(store: Store, bytes_per_second: float | None = None, latency: float = 0) -> Iterator[Store]:
    """Yield a plain-HTTP `store` as it is reached over that link."""
    port = free_port()
    front = dataclasses.replace(store, endpoint=f"http://127.0.0.1:{port}")
    flags = ["--port", port, "--rate", bytes_per_second or 0, "--latency", latency]
    with Process([sys.executable, "-m", __spec__.name, store.endpoint, *flags], cwd=ROOT) as relay:
        wait_until(lambda: http(front.endpoint)[0], process=relay, what="the relay to listen")
        yield front


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoint", help="the store's URL")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--rate", type=float, help="bytes per second over all connections")
    parser.add_argument("--latency", type=float, default=0, help="round-trip time in seconds")
    args = parser.parse_args()
    with Relay(Store("upstream", args.endpoint), link=Link(args.rate, args.latency), port=args.port):
        signal.pause()


if __name__ == "__main__":
    main()
