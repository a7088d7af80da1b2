"""The weights alone, without vLLM. Each rank is a process that copies its tensor-parallel slices.

`make test-gpu` uses this module too, so it imports nothing that needs more than torch and the streamer do.
"""

import dataclasses
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from benchmarks import sealed_models
from benchmarks.checks import (
    WrongOutputError,
    confirm_check,
    confirm_tensors,
    fingerprints_in,
    read_header,
    succeeded,
)
from testbed.folder_store import FolderStore
from testbed.process import ROOT, Env, Result, run

if TYPE_CHECKING:
    from benchmarks.lab import Lab, Sample
    from testbed.stores import Store

Loader = Literal["modelstage", "streamer", "distributed"]

READS = "checkpoints_read"
TIMEOUT = 900
MEMORY_LIMIT = "RUNAI_STREAMER_MEMORY_LIMIT"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Job:
    """What the rank runner is told."""

    loader: Loader
    ranks: int
    device: str
    staged: str = ""
    shards: Sequence[str] = ()
    largest_tensor: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    through_host: bool = False
    watch_memory: bool = False

    def run(
        self, env: Env, runner: Sequence[object] = ("-m", "benchmarks.rank_runner")
    ) -> tuple["Sample", Result]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job.json").write_text(json.dumps(dataclasses.asdict(self)))
            command = [sys.executable, *runner, folder]
            result = succeeded(run(command, env={**env, **LOOPBACK}, cwd=ROOT, timeout=TIMEOUT))
            return json.loads(Path(folder, "result.json").read_text()), result


def stage(uri: str, folder: Path, env: Env) -> str:
    """In another process, as for a worker of vLLM, so that nothing of the S3 client is warm."""
    succeeded(run([sys.executable, "-m", "modelstage", "fetch", uri, folder], env=env, timeout=TIMEOUT))
    return str(folder)


def stock_limits(loader: Loader, ranks: int, weight_bytes: int) -> dict[str, str]:
    """Each stock streamer may read 40 GB ahead. That is limited only where the machine could not hold it."""
    if ranks * weight_bytes < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        return {}
    if loader == "distributed":  # Its limit is the node's. With 0, its buffers fit the largest tensor.
        return {MEMORY_LIMIT: str(ranks << 29), "RUNAI_STREAMER_DIST_BUFFER_MIN_BYTESIZE": "0"}
    return {MEMORY_LIMIT: str(1 << 30)}


def read_into_page_cache(folder: Path) -> None:
    """The run before may have pushed the model out, and the store must not wait for the disk."""
    for shard in folder.glob("*.safetensors"):
        with shard.open("rb") as file, open(os.devnull, "wb") as nowhere:
            while os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 30):
                pass


@dataclass(frozen=True)
class Load:
    """A contender. modelstage has its default settings, and must verify every byte."""

    loader: Loader = "modelstage"
    ranks: int = 1
    model: Callable[[bool], Path] | None = sealed_models.layers
    """Of the folder store. None is the lab's Llama in its bucket, which has no digest list."""
    cache: Literal["empty", "full"] | None = None
    """The state of the node cache before each run."""
    device: str = "cpu"
    through_host: bool = False
    """The ranks are handed tensors on the host, and copy only their slices to the device."""
    watch_memory: bool = False
    """Of the reader and the window. Sampling it takes a few percent of a core."""
    check: str = ""
    """How the load must say that it was verified."""

    def __call__(self, lab: "Lab", store: "FolderStore | Store") -> Callable[[], "Sample"]:
        folder, uri = (path := self.model(lab.small), store.uri(path)) if self.model else lab.weights
        cache = lab.disk / "node-cache"
        lab.until_scenario_ends.callback(shutil.rmtree, cache, ignore_errors=True)

        def load() -> "Sample":
            if self.cache == "empty":
                shutil.rmtree(cache, ignore_errors=True)
            return self.run(store, folder, uri, lab.home, lab.wipe(), cache)

        if self.cache == "full" and not cache.exists():
            load()
        return load

    def run(
        self,
        store: "FolderStore | Store",
        folder: Path,
        uri: str,
        home: Path,
        env: Env,
        cache: Path | None = None,
    ) -> "Sample":
        """One checked run. `folder` holds what `uri` does, and the model is staged under `home`."""
        shards, env = sorted(folder.glob("*.safetensors")), {**env, **store.env}
        offsets = (entry["data_offsets"] for shard in shards for entry in read_header(shard)[1].values())
        sizes = [end - start for start, end in offsets]
        job = {
            "largest_tensor": max(sizes),
            "through_host": self.through_host,
            "watch_memory": self.watch_memory,
        }
        limits = {}
        if self.loader == "modelstage":
            options = {"verify": "require"} if self.model else {}
            if self.cache:
                options |= {"node_cache": str(cache), "node_cache_size": 2 * sum(sizes) + (1 << 30)}
            job |= {"staged": stage(uri, home / "staged", env), "options": options}
        else:
            job["shards"] = [f"{uri}/{shard.name}" for shard in shards]
            limits = stock_limits(self.loader, self.ranks, sum(sizes))
            # vLLM sets the first. The second lets the streamer use gloo.
            env |= {"RUNAI_STREAMER_S3_ENDPOINT": store.endpoint}
            env |= limits | ({"RUNAI_STREAMER_DIST": "1"} if self.loader == "distributed" else {})
        if counts := isinstance(store, FolderStore):
            read_into_page_cache(folder)
            sent_before = store.bytes_sent()

        sample, result = Job(self.loader, self.ranks, self.device, **job).run(env)

        for found, expected in zip(sample.pop("found"), fingerprints_in(folder, self.ranks), strict=True):
            confirm_tensors(found, expected)
        if self.check:
            confirm_check(result, self.check)
        if counts:
            sample[READS] = (store.bytes_sent() - sent_before) / sum(sizes)
            if self.loader == "distributed" and sample[READS] > 2:
                raise WrongOutputError(f"The streamer did not distribute its reads: {result}")
        sample["bytes_per_second"] = sum(sizes) / sample["seconds"]
        return sample | ({"limits": limits} if limits else {})
