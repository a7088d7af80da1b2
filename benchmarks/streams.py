"""The weights alone, from the store into memory, without vLLM and without head start."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.fingerprints import fingerprints_in
from benchmarks.lab import Lab, Sample, WrongOutputError, s5cmd_copy, succeeded
from benchmarks.timing import timed
from tests.support.process import ROOT, run
from tests.support.stores import Store

Fingerprints = dict[str, list[int]]
TIMEOUT = 900


@dataclass(frozen=True)
class Streams:
    """The contenders. Each method prepares, and returns a function that makes one measured run."""

    device: str = "cpu"

    def streamer(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        shards = [f"{lab.llama_uri}/{path.name}" for path in sorted(lab.llama.glob("*.safetensors"))]
        return self._probe(lab, store, ["streamer", *shards], fingerprints_in(lab.llama))

    def modelstage(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        return self._probe(lab, store, ["modelstage", lab.llama_uri], fingerprints_in(lab.llama))

    def modelstage_tenfold(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        once = fingerprints_in(lab.llama)
        expected = {f"{copy}.{name}": value for copy in range(10) for name, value in once.items()}
        return self._probe(lab, store, ["modelstage", lab.repeat_llama(10)], expected)

    def s5cmd(self, lab: Lab, store: Store) -> Callable[[], Sample]:
        command, expected = s5cmd_copy(store, lab.llama_uri, lab.memory), fingerprints_in(lab.llama)

        def copy() -> Sample:
            seconds = timed(command, lab.wipe() | store.env)["seconds"]
            return _checked({"seconds": seconds}, fingerprints_in(lab.memory), expected)

        return copy

    def _probe(self, lab: Lab, store: Store, args: list[str], expected: Fingerprints) -> Callable[[], Sample]:
        command = [sys.executable, "-m", "benchmarks.stream_probe", self.device, *args]

        def stream() -> Sample:
            result = succeeded(run(command, env=lab.wipe() | store.env, cwd=ROOT, timeout=TIMEOUT))
            sample = json.loads(result.stdout.splitlines()[-1])
            return _checked(sample, sample.pop("fingerprints"), expected)

        return stream


def _checked(sample: Sample, found: Fingerprints, expected: Fingerprints) -> Sample:
    if wrong := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
        raise WrongOutputError(f"{len(wrong)} tensors are wrong or missing, first {wrong[0]}.")
    return sample | {"bytes_per_second": sum(size for size, _ in found.values()) / sample["seconds"]}
