"""Runs tests/contract/model_probe.py. On the official wheel, classes are built as for an H100."""

import json
import os
import sys

from testbed.engine import engine_environment, on_gpu
from testbed.nvidia import StandInDriver
from testbed.process import ROOT, run

CPU_WORKER = {"VLLM_DIST_IDENT": os.getpid()}  # A CPU worker names its shared memory by this.
NO_DEVICE_WORK = {
    "QUACK_ARCH": "sm_90",
    "VLLM_DISABLE_PYNCCL": 1,
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": 1,
    "VLLM_ALLREDUCE_USE_SYMM_MEM": 0,
    "VLLM_ALLREDUCE_USE_FLASHINFER": 0,
}


def probe(cases, folder):
    """From {key: case} to {key: each rank's outcome}."""
    (folder / "cases.json").write_text(json.dumps(dict(enumerate(cases.values()))))
    env = engine_environment() | {"OMP_NUM_THREADS": "1"}
    env |= StandInDriver(folder / "driver").env | NO_DEVICE_WORK if on_gpu() else CPU_WORKER
    command = [sys.executable, "-m", "tests.contract.model_probe", folder / "cases.json", folder]
    result = run(command, env=env, cwd=ROOT, timeout=900)
    assert result.code == 0, result
    return {
        key: [json.loads(path.read_text()) for path in sorted(folder.glob(f"{number}.*"))]
        for number, key in enumerate(cases)
    }
