"""vLLM's own model classes get from our loader what they get from the default one, or the load is refused.

On the official wheel they are built as for an H100, so with the layers and formats that a GPU would get.
"""

import json
import os
import re
import sys

import pytest

from modelstage import stage
from testbed.architectures import rewritten
from testbed.engine import engine_environment, on_gpu
from testbed.nvidia import StandInDriver
from testbed.process import ROOT, run
from tests.contract.checkpoints import CHECKPOINTS

pytestmark = [pytest.mark.contract, pytest.mark.engine, *([] if on_gpu() else [pytest.mark.slow])]

CPU_WORKER = {"VLLM_DIST_IDENT": os.getpid()}  # A CPU worker names its shared memory by this.
NO_DEVICE_WORK = {
    "VLLM_DISABLE_PYNCCL": 1,
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": 1,
    "VLLM_ALLREDUCE_USE_SYMM_MEM": 0,
    "VLLM_ALLREDUCE_USE_FLASHINFER": 0,
}
LAYOUTS = {
    "one rank": {},
    "two stages": {"pipeline_parallel_size": 2},
    "divided experts": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
LOADS = [
    *(("one rank", name) for name in CHECKPOINTS),
    *(("two stages", name) for name, checkpoint in CHECKPOINTS.items() if checkpoint.has_stages),
    *(("divided experts", name) for name in ("qwen3-moe", "deepseek-v3") if on_gpu()),
]


def without(pattern):
    def edit(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}
        assert kept.keys() != tensors.keys(), pattern
        return kept

    return edit


def trials(name, folder):
    """{trial: (device, arguments)}"""
    checkpoint = CHECKPOINTS[name]
    local = checkpoint.build(folder / "local")

    def ours(source, number):
        staged = stage(source.as_uri(), folder / f"staged-{number}")
        return checkpoint.arguments(staged.path) | {"load_format": "modelstage"}

    whole = ours(local, "whole")
    return {
        "local": ("cpu", checkpoint.arguments(local)),
        "ours": ("cpu", whole),
        "meta": ("meta", whole),
    } | {
        part: ("meta", ours(rewritten(local, folder / str(number), without(part)), number))
        for number, part in enumerate(checkpoint.parts)
    }


@pytest.fixture(scope="module")
def results(_downloaded, tmp_path_factory):
    """{(layout, checkpoint, trial): each rank's outcome}"""
    folder = tmp_path_factory.mktemp("classes")
    built = {name: trials(name, tmp_path_factory.mktemp("checkpoint")) for name in CHECKPOINTS}
    cases = {
        (layout, name, trial): {
            "layout": LAYOUTS[layout],
            "classes": CHECKPOINTS[name].classes,
            "device": device,
            "arguments": arguments,
        }
        for layout, name in LOADS
        for trial, (device, arguments) in built[name].items()
    }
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


@pytest.mark.parametrize(("layout", "name"), LOADS)
def test_each_parameter_holds_what_the_default_loader_puts_there(results, layout, name):
    local, ours, meta = (results[layout, name, trial] for trial in ("local", "ours", "meta"))
    assert len(local) == (2 if LAYOUTS[layout] else 1)
    assert all("parameters" in rank for rank in local + ours + meta), local + ours + meta
    assert ours == local
    assert [list(rank["parameters"]) for rank in meta] == [list(rank["parameters"]) for rank in local]


@pytest.mark.parametrize(("layout", "name"), LOADS)
def test_every_rank_refuses_a_checkpoint_that_lacks_a_part(results, layout, name):
    outcomes = {part: results[layout, name, part] for part in CHECKPOINTS[name].parts}
    reasons = {
        part: {rank.get("reason") or rank.get("crash") for rank in outcomes[part]} for part in outcomes
    }
    assert reasons == {part: {"weights_incomplete"} for part in outcomes}


def test_the_refusal_names_the_layer_and_the_expert(results):
    (outcome,) = results["one rank", "qwen3-moe", CHECKPOINTS["qwen3-moe"].parts[1]]
    assert re.search(r"layers\.1\.mlp\.experts\S* \(up of expert 3\)", outcome["message"])
