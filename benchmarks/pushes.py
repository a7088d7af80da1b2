"""Publishing a folder to the bucket, from the process's start to its exit."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.checks import WrongOutputError
from benchmarks.lab import Lab, Sample
from benchmarks.timing import timed
from modelstage.system.files import sha256_of
from testbed import models
from testbed.checkpoints import small_files, write_files
from testbed.process import MODELSTAGE
from testbed.stores import Store, program

PREFIX = "pushed"


def s5cmd(lab: Lab, store: Store) -> Callable[[], Sample]:
    folder = _weights(lab)
    command = [program("s5cmd"), "--endpoint-url", store.endpoint, "cp", f"{folder}/*"]
    return _push(lab, store, [*command, f"{lab.bucket.uri(PREFIX)}/"], folder)


def modelstage(lab: Lab, store: Store, folder: Path | None = None) -> Callable[[], Sample]:
    folder = folder or _weights(lab)
    return _push(lab, store, [MODELSTAGE, "push", folder, lab.bucket.uri(PREFIX)], folder)


def modelstage_tenfold(lab: Lab, store: Store) -> Callable[[], Sample]:
    """Each shard has each of its tensors ten times. They are holes, so that only the copy takes disk."""
    folder = Path(lab.until_scenario_ends.enter_context(tempfile.TemporaryDirectory(dir=lab.disk)))
    write_files(small_files(), folder)
    for shard in _weights(lab).glob("*.safetensors"):
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            size = shard.stat().st_size - file.tell()
        del header["__metadata__"]
        repeated = {
            f"{copy}.{name}": entry | {"data_offsets": [copy * size + at for at in entry["data_offsets"]]}
            for copy in range(10)
            for name, entry in header.items()
        }
        text = json.dumps(repeated).encode()
        with (folder / shard.name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + 10 * size)
    return modelstage(lab, store, folder)


def _weights(lab: Lab) -> Path:
    return models.llama_weights(models.TINY if lab.small else models.LARGE)


def _push(lab: Lab, store: Store, command: list[object], folder: Path) -> Callable[[], Sample]:
    expected = {path.name: sha256_of(path) for path in folder.iterdir()}
    size = sum(path.stat().st_size for path in folder.iterdir())

    def uploaded(name: str) -> str:
        body = lab.bucket.store.client.get_object(Bucket=lab.bucket.name, Key=f"{PREFIX}/{name}")["Body"]
        digest = hashlib.sha256()
        for chunk in body.iter_chunks(1 << 20):
            digest.update(chunk)
        return digest.hexdigest()

    def push() -> Sample:
        try:
            sample = timed(command, lab.wipe() | store.env)
            keys = lab.bucket.keys(f"{PREFIX}/")
            wrong = [n for n in expected if f"{PREFIX}/{n}" not in keys or uploaded(n) != expected[n]]
        finally:
            lab.bucket.clear(f"{PREFIX}/")
        if wrong:
            raise WrongOutputError(f"{len(wrong)} files are wrong or missing, first {wrong[0]}.")
        return sample | {"bytes_per_second": size / sample["seconds"]}

    return push
