"""Several streams of one model on one node, each in a process of its own, without vLLM."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.fingerprints import fingerprint, fingerprints_in
from benchmarks.lab import CACHE_SIZE, Lab, Sample, succeeded
from benchmarks.streams import TIMEOUT, checked, tenfold
from testbed.pieces import bytes_in, sampling
from testbed.process import modelstage
from testbed.ranks import Job, start_ranks
from testbed.stores import Store

SHARED = "shared_memory_bytes"


@dataclass(frozen=True)
class Loads:
    """A contender. Unless they are the `ranks` of one pod, the streams know nothing of each other."""

    count: int
    ranks: bool = False
    cache: str | None = None
    """The node cache is `empty` before each run, or `full`."""
    is_tenfold: bool = False

    def __call__(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        folder, uri = lab.weights
        expected, cache = fingerprints_in(folder), lab.disk / "node-cache"
        if self.is_tenfold:
            uri, expected = lab.repeat_weights(10), tenfold(expected)
        if self.cache == "full":
            cache = lab.disk / "full-node-cache"
        lab.until_scenario_ends.callback(shutil.rmtree, cache, ignore_errors=True)

        def job(number: int, env: dict[str, str | None]) -> Job:
            options = {"node_cache": cache, "node_cache_size": CACHE_SIZE} if self.cache else {}
            if self.ranks:
                options |= {"local_rank": number, "local_ranks": self.count, "state_dir": lab.memory}
            env = env | {"MODELSTAGE_HEAD_START": str(lab.window)}
            return Job(lab.home / "staged", env, options, checksum=fingerprint)

        def run() -> Sample:
            env = lab.wipe() | store.env
            if self.cache == "empty":
                shutil.rmtree(cache, ignore_errors=True)
            succeeded(modelstage("fetch", uri, lab.home / "staged", env=env))
            with (
                sampling(lambda: bytes_in(lab.memory / "head-start"), 0.02) as used,
                start_ranks([job(number, env) for number in range(self.count)]) as ranks,
            ):
                results = [rank.wait(TIMEOUT) for rank in ranks]
            seconds = max(result["ended"] for result in results) - min(result["began"] for result in results)
            sample, *_ = [checked({"seconds": seconds}, result["crcs"], expected) for result in results]
            sample["weight_bytes"] = sum(size for size, _ in expected.values())
            return sample | ({SHARED: max(used)} if self.ranks else {})

        if self.cache == "full":
            run()
        return run
