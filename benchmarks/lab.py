"""What the scenarios share: the stores, the models in them, and places that are wiped before each run."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import sealed_models
from testbed import checkpoints, models
from testbed.folder_store import FolderStore, folder_server
from testbed.stores import Bucket, Store, is_installed, minio_server, moto_server, program
from testbed.tls import Authority

# One run's figures. Each has "seconds".
Sample = dict[str, Any]
# Called once to prepare, unmeasured. What it returns is called for each run.
Contender = Callable[["Lab", Store | FolderStore], Callable[[], Sample]]

# S3 wants at least this much in each part of an upload but the last.
SMALLEST_PART = 5 << 20
# Less than a sixth of the Llama, as a node's window is of a large model.
WINDOW = 236 << 20
CACHE_SIZE = 4 << 30
CACHE_VARIABLES = ("XDG_", "VLLM_", "TORCHINDUCTOR_", "TRITON_", "FLASHINFER_", "HF_HOME", "CUDA_CACHE_")


def s5cmd_copy(store: Store, uri: str, directory: Path) -> list[str]:
    return [program("s5cmd"), "--endpoint-url", store.endpoint, "cp", f"{uri}/*", f"{directory}/"]


@dataclass
class Lab:
    """With `small`, the models are tiny: that tests the harness, and measures nothing of interest."""

    disk: Path
    memory: Path
    small: bool
    until_lab_closes: contextlib.ExitStack
    until_scenario_ends: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @functools.cached_property
    def bucket(self) -> Bucket:
        """In MinIO, or without it, in moto."""
        server = minio_server() if is_installed("minio") else moto_server()
        return self.until_lab_closes.enter_context(server).bucket("models")

    def folder_store(self, *, tls: bool) -> contextlib.AbstractContextManager[FolderStore]:
        return folder_server(sealed_models.FOLDER, Authority(self.disk).issue() if tls else None)

    @property
    def home(self) -> Path:
        return self.disk / "home"

    @property
    def window(self) -> int:
        return 32 << 20 if self.small else WINDOW

    def wipe(self) -> dict[str, str | None]:
        """Make this machine a fresh pod, and return its variables.

        The paths stay the same, as they do between pods, because vLLM's compile cache is keyed by them.
        """
        for directory in (self.home, self.disk / "tmp", self.memory):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
        unset = {name: None for name in os.environ if name.startswith(CACHE_VARIABLES)}
        return unset | {"HOME": str(self.home), "TMPDIR": str(self.disk / "tmp")}

    @functools.cached_property
    def llama(self) -> Path:
        return models.llama(models.TINY if self.small else models.LARGE)

    @functools.cached_property
    def llama_uri(self) -> str:
        return self.bucket.upload(self.llama, "llama")

    @functools.cached_property
    def smollm2_uri(self) -> str:
        return self.bucket.upload(models.smollm2(), "SmolLM2")

    @functools.cached_property
    def weights(self) -> tuple[Path, str]:
        """The Llama's tensors, for which no Hub is needed: a folder, and the URI of its copy."""
        folder = models.llama_weights(models.TINY if self.small else models.LARGE)
        return folder, self.bucket.upload(folder, "weights")

    @functools.cached_property
    def many_tensors(self) -> tuple[Path, str]:
        """The same for 100,000 tensors of 8 KiB."""
        files = checkpoints.checkpoint(
            shards=10, tensors_per_shard=100 if self.small else 10_000, tensor_bytes=8192
        )
        folder = checkpoints.write_files(files, self.disk / "many")
        return folder, self.bucket.upload(folder, "many")

    def repeat_weights(self, copies: int) -> str:
        """A model that has each tensor `copies` times, as "N.NAME". The store copies nearly all of it."""
        client, bucket, prefix = self.bucket.store.client, self.bucket.name, f"llama-x{copies}"
        if f"{prefix}/{checkpoints.INDEX}" in self.bucket.keys(prefix):
            return self.bucket.uri(prefix)
        folder, source = self.weights[0], self.weights[1].removeprefix("s3://")
        weight_map = {}
        for shard in sorted(folder.glob("*.safetensors")):
            with shard.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                first_data = file.read(SMALLEST_PART)
                rest = f"bytes={file.tell()}-{shard.stat().st_size - 1}"
            del header["__metadata__"]
            for copy in range(copies):
                renamed = {f"{copy}.{name}": entry for name, entry in header.items()}
                weight_map |= dict.fromkeys(renamed, f"{copy}-{shard.name}")
                text = json.dumps(renamed).encode()
                text += b" " * (-len(text) % 8)
                target = {"Bucket": bucket, "Key": f"{prefix}/{copy}-{shard.name}"}
                target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]
                body = len(text).to_bytes(8, "little") + text + first_data
                head = client.upload_part(**target, PartNumber=1, Body=body)
                tail = client.upload_part_copy(
                    **target, PartNumber=2, CopySource=f"{source}/{shard.name}", CopySourceRange=rest
                )["CopyPartResult"]
                parts = [{"PartNumber": n, "ETag": part["ETag"]} for n, part in ((1, head), (2, tail))]
                client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})
        index = {checkpoints.INDEX: checkpoints.to_json({"metadata": {}, "weight_map": weight_map})}
        return self.bucket.upload(checkpoints.small_files() | index, prefix)


@contextlib.contextmanager
def open_lab(*, small: bool) -> Iterator[Lab]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as disk,
        tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as memory,
        contextlib.ExitStack() as stores,
    ):
        yield Lab(Path(disk), Path(memory, "copy"), small, stores)
