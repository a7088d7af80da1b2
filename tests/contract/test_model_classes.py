"""vLLM's own model classes get from our loader what they get from the default one, or the load is refused.

On the official wheel they are built as for an H100, so with the layers and formats that a GPU would get.
"""

import re

import pytest

from modelstage import stage
from testbed.architectures import rewritten
from testbed.engine import on_gpu
from tests.contract.checkpoints import CHECKPOINTS

pytestmark = [pytest.mark.contract, pytest.mark.engine, *([] if on_gpu() else [pytest.mark.slow])]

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
    folder.mkdir()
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


def probe_cases(folder):
    built = {name: trials(name, folder / name) for name in CHECKPOINTS}
    return {
        (layout, name, trial): {
            "layout": LAYOUTS[layout],
            "classes": CHECKPOINTS[name].classes,
            "device": device,
            "arguments": arguments,
        }
        for layout, name in LOADS
        for trial, (device, arguments) in built[name].items()
    }


@pytest.fixture(scope="module")
def results(probed):
    """{(layout, checkpoint, trial): each rank's outcome}"""
    return probed[__name__][1]


@pytest.mark.parametrize(("layout", "name"), LOADS)
def test_each_parameter_holds_what_the_default_loader_puts_there(results, layout, name):
    local, ours, meta = (results[layout, name, trial] for trial in ("local", "ours", "meta"))
    assert len(local) == (2 if LAYOUTS[layout] else 1)
    assert all("parameters" in rank for rank in local + ours + meta), local + ours + meta
    assert [rank["parameters"] for rank in ours] == [rank["parameters"] for rank in local]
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
