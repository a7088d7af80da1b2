"""Ranks that stream one model without vLLM, each in a process of its own. torch is imported once for all."""

import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import signal
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testbed import procfs
from testbed.process import Env, Result, clean_environment

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["modelstage.streaming.tensors", "modelstage_vllm.engine.prepare", "modelstage.stores.s3.store"]
)
_WINDOW = "memfd:modelstage-window"
MARK = "TESTBED_POD"
"""A variable by whose value `helpers_of` knows the processes that some ranks have started."""


@dataclass(frozen=True)
class Job:
    """`options` are those of `stream_weights`."""

    model: str | Path
    env: Env
    options: Mapping[str, Any] = field(default_factory=dict)
    keeps: bool = False
    """As a model that holds on to every tensor."""
    pause: float = 0
    """Seconds after each tensor."""
    only: list[str] | None = None
    """The tensors that it wants, as a rank that skips the others."""
    lingers: bool = False
    """As a process that lives on after a failure."""
    uid: int | None = None
    checksum: Callable[[Any], object] = zlib.crc32


class Rank:
    """A running stream."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._folder = folder
        self._delivered = _FORKS.RawValue("i", 0)
        self.process = _FORKS.Process(target=_stream, args=(job, folder, self._delivered))
        self.process.start()

    @property
    def delivered(self) -> int:
        return self._delivered.value

    def result(self) -> Result:
        out, err = (
            (self._folder / name).read_text() if (self._folder / name).exists() else "" for name in "12"
        )
        return Result(self.process.exitcode, out, err)

    def wait(self, timeout: float = 90) -> dict[str, Any]:
        """Its `crcs` by name, when it `began` and `ended`, and how much of the window was still `mapped`."""
        self.process.join(timeout)
        if (result := self.result()).code != 0:
            raise AssertionError(f"The rank has not ended well: {result}")
        return json.loads(result.stdout)


@contextlib.contextmanager
def start_rank(job: Job) -> Iterator[Rank]:
    with tempfile.TemporaryDirectory() as folder:
        rank = Rank(job, Path(folder))
        try:
            yield rank
        finally:
            rank.process.kill()
            rank.process.join()


@contextlib.contextmanager
def start_ranks(jobs: list[Job]) -> Iterator[list[Rank]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start_rank(job)) for job in jobs]


def _stream(job: Job, folder: Path, delivered: Any) -> None:
    gc.freeze()  # Or a collection would copy every page of the imports.
    import torch

    from modelstage import ModelstageError
    from modelstage.status.logs import log_to_stderr, report_failure
    from modelstage_vllm import stream_weights

    for descriptor in (1, 2):
        os.dup2(os.open(folder / str(descriptor), os.O_WRONLY | os.O_CREAT), descriptor)
    environment = clean_environment(job.env)
    os.environ.clear()
    os.environ.update(environment)
    log_to_stderr()
    torch.set_num_threads(1)
    if job.uid is not None:
        _become(job.uid)

    def crc(tensor: Any) -> object:
        return job.checksum(tensor.reshape(-1).view(torch.uint8).numpy())

    found, began = {}, time.monotonic()
    try:
        for name, tensor in stream_weights(job.model, **job.options) if job.only is None else _some(job):
            found[name] = tensor if job.keeps else crc(tensor)
            delivered.value += 1
            del tensor
            if job.pause:
                time.sleep(job.pause)
    except ModelstageError as error:
        code = report_failure(error, None)
        if job.lingers:
            signal.pause()
        raise SystemExit(code) from None
    ended, maps = time.monotonic(), Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in maps if _WINDOW in line)
    mapped = sum(int(end, 16) - int(start, 16) for start, end in spans)
    crcs = {name: crc(tensor) for name, tensor in found.items()} if job.keeps else found
    print(json.dumps({"crcs": crcs, "began": began, "ended": ended, "mapped": mapped}), flush=True)


def _become(uid: int) -> None:
    """The user and its children may read anything, since Python itself may be in root's home."""
    set_dumpable, keep_capabilities, ambient, raise_one, read_search, version = 4, 8, 47, 2, 2, 0x20080522
    libc = ctypes.CDLL(None)
    os.umask(0o077)
    libc.prctl(keep_capabilities, 1, 0, 0, 0)
    os.setuid(uid)
    sets = (ctypes.c_uint32 * 6)(*[1 << read_search] * 3)
    assert not libc.capset((ctypes.c_uint32 * 2)(version, 0), sets)
    assert not libc.prctl(ambient, raise_one, read_search, 0, 0)
    libc.prctl(set_dumpable, 1, 0, 0, 0)


def _some(job: Job) -> Iterator[tuple[str, Any]]:
    from modelstage.options import Options
    from modelstage.staged import ShardRead
    from modelstage.status.progress import Progress
    from modelstage.streaming import tensors
    from modelstage.system.tasks import run_blocking
    from modelstage_vllm.engine.prepare import prepare_model

    keywords, wanted = dict(job.options), set(job.only or ())
    label, ranks = str(keywords.pop("local_rank")), keywords.pop("local_ranks")
    options, rank = Options.read(keywords), tensors.Rank(label=label, local=ranks, sharing=ranks)
    proof = run_blocking(prepare_model(job.model, options, Progress(), wait=False))
    reads = [ShardRead(r.shard, [t for t in r.tensors if t.name in wanted]) for r in proof.staged.reads()]
    with contextlib.closing(Progress(options.state_dir, f"rank-{label}")) as progress:
        yield from tensors.stream_tensors(proof, reads, options, progress, rank)


def helpers_of(mark: object, program: str = "") -> list[int]:
    """The readers and their children that have this `MARK`, and whose command line contains `program`."""
    commands = ((pid, procfs.command_of(pid)) for pid in procfs.numbers_in("/proc"))
    return [
        pid
        for pid, command in commands
        if all(part in command for part in (" -P ", "streaming", program))
        and f"{MARK}={mark}" in procfs.read(pid, "environ").split("\0")
    ]


def crcs_of(files: Mapping[str, bytes]) -> dict[str, int]:
    """What a rank should find, as the safetensors library reads the shards."""
    import safetensors

    shards = (data for path, data in files.items() if path.endswith(".safetensors"))
    return {
        name: zlib.crc32(tensor["data"]) for data in shards for name, tensor in safetensors.deserialize(data)
    }
