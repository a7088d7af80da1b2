"""Staging alone, from the process's start to its exit."""

from collections.abc import Callable

from benchmarks.checks import WrongOutputError
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.timing import timed
from testbed import models
from testbed.checkpoints import Files, checkpoint, header_of, read_files, shard_names
from testbed.process import MODELSTAGE, TOOLS
from testbed.stores import Store

KSERVE = """
import sys
from kserve_storage import Storage
Storage.download(sys.argv[1], sys.argv[2], ignore_patterns=["*.safetensors"])
"""


def kserve(lab: Lab, store: Store) -> Callable[[], Sample]:
    files = read_files(models.smollm2())
    expected = {name: content for name, content in files.items() if name not in shard_names(files)}
    return _fetch(lab, store, [TOOLS / "kserve/bin/python", "-c", KSERVE, f"{lab.smollm2_uri}/"], expected)


def modelstage(lab: Lab, store: Store) -> Callable[[], Sample]:
    return _fetch(lab, store, [MODELSTAGE, "fetch", lab.smollm2_uri], _staged(read_files(models.smollm2())))


def modelstage_with_shards(shards: int) -> Contender:
    """A model with 600 tensors in each shard. They are tiny, since only their headers are read."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        files = checkpoint(shards=shards, tensors_per_shard=6 if lab.small else 600, tensor_bytes=1024)
        uri = lab.bucket.upload(files, f"shards-{shards}")
        return _fetch(lab, store, [MODELSTAGE, "fetch", uri], _staged(files))

    return prepare


def _staged(files: Files) -> Files:
    return files | {name: header_of(files[name]) for name in shard_names(files)}


def _fetch(lab: Lab, store: Store, command: list[object], expected: Files) -> Callable[[], Sample]:
    def fetch() -> Sample:
        sample = timed([*command, lab.home / "staged"], lab.wipe() | store.env)
        found = read_files(lab.home / "staged")
        if wrong := [name for name, content in expected.items() if found.get(name) != content]:
            raise WrongOutputError(f"{len(wrong)} files are wrong or missing, first {wrong[0]}.")
        return sample

    return fetch
