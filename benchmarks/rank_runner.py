"""Runs the ranks of one load, without vLLM, and measures them and every process that they start.

python -m benchmarks.rank_runner FOLDER    reads job.json there, and writes result.json

The ranks are forked once torch is imported, and begin together. Imports, the device's context and the
process group come before the clock starts. Opening the model and starting any reader come after.
"""

import contextlib
import ctypes
import gc
import json
import multiprocessing.connection
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import runai_model_streamer_s3  # noqa: F401 - or the stock streamer would import it on the clock
import torch
from runai_model_streamer import SafetensorsStreamer

from benchmarks.checks import fingerprint, split_axis
from benchmarks.loads import Job
from modelstage.status.logs import log_to_stderr
from modelstage_vllm import stream_weights
from testbed import procfs
from testbed.procfs import descendants

Tensors = Iterator[tuple[str, torch.Tensor]]
# Gets the job, the rank, its device and a barrier for all ranks. What it returns consumes the tensors.
Consumer = Callable[[Job, int, torch.device, Callable[[], Any]], Callable[[Tensors], Any]]

PR_SET_CHILD_SUBREAPER = 36
SAMPLE_SECONDS = 0.25


def copy_slices(job: Job, rank: int, device: torch.device, _: object) -> Callable[[Tensors], Any]:
    """As vLLM's weight loaders do, but every slice goes to the same memory."""
    memory = torch.zeros(job.largest_tensor // job.ranks, dtype=torch.uint8, device=device)
    readable = memory.numpy() if memory.is_cpu else memory

    def consume(tensors: Tensors) -> dict[str, int]:
        found, targets = {}, {}
        for name, tensor in tensors:
            if tensor.dim() > 1:
                width = tensor.shape[axis := split_axis(name)] // job.ranks
                tensor = tensor.narrow(axis, rank * width, width)
            if (kind := (tensor.dtype, tensor.shape)) not in targets:
                targets[kind] = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            targets[kind].copy_(tensor)
            found[name] = fingerprint(readable[: tensor.nbytes])
        return found

    return consume


def _stock(job: Job, device: str) -> Tensors:
    """As in vLLM 0.36's runai_safetensors_weights_iterator."""
    with SafetensorsStreamer() as streamer:
        streamer.stream_files(
            job.shards, device=device, is_distributed=job.loader == "distributed", owned=True
        )
        yield from streamer.get_tensors()


def _rank(job: Job, rank: int, folder: Path, barrier: Any, consumer: Consumer) -> None:
    torch.set_num_threads(1)  # As vLLM does for its workers.
    device, gpus = torch.device(job.device), 0
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
    # NCCL needs a GPU for each rank, and the streamer uses gloo only on the host.
    uses_gloo = job.loader == "distributed" and gpus < job.ranks
    streams_to = "cpu" if job.through_host or uses_gloo else str(device)
    if job.loader == "distributed":
        place = {"init_method": f"file://{folder}/group", "rank": rank, "world_size": job.ranks}
        torch.distributed.init_process_group("gloo" if uses_gloo else "nccl", **place)
    if job.loader == "modelstage":
        stream_weights(job.staged).close()  # For its late imports. It reads no weights.
        log_to_stderr()
    consume = consumer(job, rank, device, barrier.wait)
    gc.collect()
    barrier.wait()

    began, cpu_before = time.monotonic(), _cpu_seconds()
    if job.loader == "modelstage":
        place = {"local_rank": rank, "local_ranks": job.ranks, "device": streams_to}
        found = consume(stream_weights(job.staged, **place, **job.options))
    else:
        found = consume(_stock(job, streams_to))
    ended = time.monotonic()

    barrier.wait()  # An engine's ranks stay alive until all have loaded.
    while descendants(os.getpid()):  # A reader's CPU time counts only once it has been waited for.
        time.sleep(0.01)
    result = {"began": began, "ended": ended, "cpu_seconds": _cpu_seconds() - cpu_before, "found": found}
    (folder / f"{rank}.json").write_text(json.dumps(result))


def _cpu_seconds() -> float:
    """Of this process, and of the descendants that have been waited for."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _memory_beside(ranks: set[int]) -> int:
    """The anonymous memory of the other descendants, and the pages of every memfd. Each page counts once."""
    family, ours = descendants(os.getpid()), procfs.command_of(os.getpid())
    # Between fork and exec, a rank's child shows the rank's memory.
    others = (pid for pid in family if pid not in ranks and procfs.command_of(pid) != ours)
    sizes = re.findall(r"Pss_Anon:\s+(\d+) kB", "".join(procfs.read(pid, "smaps_rollup") for pid in others))
    return 1024 * sum(map(int, sizes)) + procfs.memfd_bytes(family)


def main(consumer: Consumer = copy_slices) -> None:
    folder = Path(sys.argv[1])
    job = Job(**json.loads((folder / "job.json").read_text()))
    # A process that outlives its rank becomes our child, so that its CPU time counts too.
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("This kernel cannot make a process a subreaper.")
    gc.freeze()  # Or each rank's first collection would copy the pages of all imports.
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(job.ranks)
    ranks = [
        context.Process(target=_rank, args=(job, n, folder, barrier, consumer)) for n in range(job.ranks)
    ]
    for rank in ranks:
        rank.start()

    peak = 0
    while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        multiprocessing.connection.wait(running, SAMPLE_SECONDS)
        if any(rank.exitcode for rank in ranks):
            break
        if job.watch_memory:
            peak = max(peak, _memory_beside({rank.pid for rank in ranks}))
    if any(codes := [rank.exitcode for rank in ranks]):
        for rank in ranks:
            rank.kill()
        sys.exit(f"A rank failed. Their exit codes: {codes}")

    results = [json.loads((folder / f"{n}.json").read_text()) for n in range(job.ranks)]
    cpu_before = _cpu_seconds()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    summary = {
        "cpu_seconds": _cpu_seconds() - cpu_before + sum(result["cpu_seconds"] for result in results),
        "seconds": max(result["ended"] for result in results) - min(result["began"] for result in results),
        "found": [result["found"] for result in results],
    }
    (folder / "result.json").write_text(json.dumps(summary | ({"memory_bytes": peak} if peak else {})))


if __name__ == "__main__":
    main()
