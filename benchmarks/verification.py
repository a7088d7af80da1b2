"""What verification costs a stream: the same bytes with each kind of evidence, and with none."""

import dataclasses
import functools
import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.checks import succeeded
from benchmarks.lab import Contender, Lab, Sample
from benchmarks.loads import Load
from testbed.process import modelstage
from testbed.signatures import key_pair, reference_sign
from testbed.stores import Store


@dataclasses.dataclass(frozen=True)
class Published:
    """One bucket folder for each kind. They are made once, since their stores outlive a scenario."""

    with_list: str
    with_crc: str
    with_composite: str
    signed: str
    key: Path


@functools.cache
def _published(store: Store, bucket: str, folder: Path, disk: Path) -> Published:
    private, public = key_pair(disk / "keys")
    uris = {name: f"s3://{bucket}/{folder.name}-{name}" for name in ("list", "crc", "composite", "signed")}
    for name in ("list", "crc"):
        succeeded(modelstage("push", folder, uris[name], env=store.env, timeout=900))
    store.client.delete_object(Bucket=bucket, Key=f"{folder.name}-crc/modelstage.digests.json")
    reference_sign(signed := shutil.copytree(folder, disk / "signed"), private)
    for path in signed.iterdir():
        store.client.upload_file(str(path), bucket, f"{folder.name}-signed/{path.name}")
        if path.name != "model.sig":  # As the AWS CLI and boto3 upload.
            key = f"{folder.name}-composite/{path.name}"
            store.client.upload_file(str(path), bucket, key, {"ChecksumAlgorithm": "CRC32"})
    shutil.rmtree(signed)
    return Published(*uris.values(), public)


def verified(kind: str, check: str, *, many: bool = False, **variables: str) -> Contender:
    """`kind` is a field of Published. A run counts only if the load says that `check` covered every byte."""

    def prepare(lab: Lab, store: Store) -> Callable[[], Sample]:
        folder = (lab.many_tensors if many else lab.weights)[0]
        published = _published(
            lab.bucket.store, lab.bucket.name, folder, lab.disk / f"{folder.name}-evidence"
        )
        env = variables | ({"MODELSTAGE_SIGNED_BY": str(published.key)} if check == "signature" else {})
        load, uri = Load(model=None, watch_memory=True, check=check), getattr(published, kind)
        return lambda: load.run(store, folder, uri, lab.home, lab.wipe() | env)

    return prepare


def hashed_then_streamed(lab: Lab, store: Store) -> Callable[[], Sample]:
    """The least that checking a signature apart from the load costs: the bytes are in memory already."""
    stream = verified("signed", "none", MODELSTAGE_VERIFY="off")(lab, store)

    def run() -> Sample:
        seconds = 0.0
        for path in lab.weights[0].glob("*.safetensors"):
            data, began = path.read_bytes(), time.monotonic()
            hashlib.sha256(data)
            seconds += time.monotonic() - began
        return {"seconds": seconds + stream()["seconds"]}

    return run
