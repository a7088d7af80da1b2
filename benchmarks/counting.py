"""Counts what a contender reads, at the store."""

from collections.abc import Callable

from benchmarks.lab import Contender, Lab, Sample
from benchmarks.loads import READS
from testbed.link import Link
from testbed.relay import Relay
from testbed.stores import Store


def counted(contender: Contender, bytes_per_second: float | None = None, latency: float = 0) -> Contender:
    """Every body counts, small files too. The contender's runs must report their `weight_bytes`."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        relay = lab.until_scenario_ends.enter_context(Relay(store))
        start = contender(lab, relay.front)
        relay.link = Link(bytes_per_second, latency)

        def run() -> Sample:
            relay.requests.clear()
            sample = start()
            return sample | {READS: relay.bytes_sent() / sample["weight_bytes"]}

        return run

    return prepare
