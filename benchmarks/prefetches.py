"""Copying a model from the bucket to the node's disk, from the process's start to its exit."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.checks import WrongOutputError, succeeded
from benchmarks.lab import Contender, Lab, Sample, s5cmd_copy
from benchmarks.timing import timed
from modelstage import StagedModel
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import cut
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.system.files import sha256_of
from testbed.process import MODELSTAGE, run
from testbed.stores import Store


def s5cmd(copies: int = 1) -> Contender:
    """The model has each of the Llama's tensors `copies` times."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        uri, copy = _model(lab, copies), lab.home / "copy"
        return _copy(lab, store, uri, s5cmd_copy(store, uri, copy), lambda name: sha256_of(copy / name))

    return prepare


def modelstage(copies: int = 1) -> Contender:
    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        uri, root, dest = _model(lab, copies), lab.home / "cache", lab.disk / f"prefetched-{copies}"
        succeeded(run([MODELSTAGE, "fetch", uri, dest], env=store.env))
        staged = StagedModel.open(dest)
        command = [MODELSTAGE, "prefetch", uri, "--node-cache", root, "--node-cache-size", f"{2 * copies}Gi"]
        return _copy(lab, store, uri, command, lambda name: _cached_sha256(root, staged, name))

    return prepare


def _model(lab: Lab, copies: int) -> str:
    return lab.weights[1] if copies == 1 else lab.repeat_weights(copies)


def _cached_sha256(root: Path, staged: StagedModel, name: str) -> str:
    digest = hashlib.sha256(staged.content(name))
    with contextlib.closing(NodeCache(root, None, 0)) as cache, contextlib.suppress(OSError):
        for piece in cut(prove(staged, Policy()), name):
            digest.update(cache.read(piece))
    return digest.hexdigest()


def _copy(
    lab: Lab, store: Store, uri: str, command: Sequence[object], copied: Callable[[str], str]
) -> Callable[[], Sample]:
    prefix, expected, size = f"{uri.rpartition('/')[2]}/", {}, 0
    for key in (key for key in lab.bucket.keys(prefix) if key.endswith(".safetensors")):
        answer, digest = lab.bucket.store.client.get_object(Bucket=lab.bucket.name, Key=key), hashlib.sha256()
        for chunk in answer["Body"].iter_chunks(1 << 20):
            digest.update(chunk)
        expected[key.removeprefix(prefix)] = digest.hexdigest()
        size += answer["ContentLength"]

    def copy() -> Sample:
        sample = timed(command, lab.wipe() | store.env)
        if wrong := [name for name, digest in expected.items() if copied(name) != digest]:
            raise WrongOutputError(f"{len(wrong)} shards are wrong or missing, first {wrong[0]}.")
        return sample | {"bytes_per_second": size / sample["seconds"]}

    return copy
