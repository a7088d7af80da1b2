"""The official wheel's boot on its CUDA platform, with a stand-in driver that shows who initialises CUDA."""

import contextlib
import json
import re

import pytest

from testbed import models
from testbed.checkpoints import read_files, to_json
from testbed.engine import START_TIMEOUT, engine_flags
from testbed.process import free_port, start_modelstage, wait_until
from tests.support.plugins import model_plugin, plugin

pytestmark = [pytest.mark.contract, pytest.mark.engine]

CUINIT = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}


@pytest.fixture
def start(bucket, driver):
    def start(*flags, config=None, **env):
        files = read_files(models.llama())
        files["config.json"] = to_json(json.loads(files["config.json"]) | (config or {}))
        command = ["serve", bucket.upload(files), *engine_flags(free_port(), eager=False), *flags]
        server = stack.enter_context(start_modelstage(*command, env=bucket.store.env | driver.env | env))
        server.api = server.wait_for_event("vllm_started")["pid"]
        return server

    with contextlib.ExitStack() as stack:
        yield start


def choices(server):
    return [(event["method"], event["why"]) for event in server.result().named("boot")]


def pids_of(kind, server):
    return set(map(int, re.findall(rf"\({kind}\w* pid=(\d+)\)", server.result().stdout)))


@pytest.mark.parametrize(
    ("flags", "config", "kind", "count"),
    [
        ([], {}, "EngineCore", 1),
        (
            ["-tp", 2, "--enable-expert-parallel"],
            EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "quantization_config": FP8},
            "Worker",
            2,
        ),
    ],
    ids=["one GPU", "FP8 experts on two"],
)
def test_cuda_is_first_initialised_after_the_last_fork(flags, config, kind, count, start, driver):
    server = start(*flags, "--no-numa-bind", config=config)
    fallback = server.wait_for_event("boot_fallback", START_TIMEOUT)  # The stand-in can do no more.
    assert [method for method, _ in choices(server)] == ["fork"]
    assert "after it had forked" in fallback["why"]
    assert driver.initialised_in()
    assert driver.initialised_in() <= pids_of(kind, server)
    assert len(pids_of(kind, server)) == count


def test_a_class_that_initialises_cuda_is_imported_only_in_a_child_and_then_nothing_is_forked(
    start, driver, tmp_path
):
    server = start("--no-numa-bind", **model_plugin(tmp_path / "plugin", "LlamaForCausalLM", CUINIT))
    wait_until(lambda: pids_of("EngineCore", server), START_TIMEOUT, process=server)
    assert choices(server)[-1] == ("spawn", "their_model.TheirLlama initialises CUDA when it is imported")
    assert driver.initialised_in()
    assert server.api not in driver.initialised_in()
    assert not server.result().named("boot_fallback")


def test_a_plugin_that_initialises_cuda_rules_out_even_a_fork_that_was_asked_for(start, tmp_path):
    server = start("--boot", "fork", **plugin(tmp_path / "plugin", CUINIT))
    server.wait_for_event("boot", START_TIMEOUT)
    assert choices(server) == [("spawn", "the CUDA driver is initialised")]


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (CUINIT, "the CUDA driver is initialised"),
        (
            "import time; from modelstage.system import tasks; tasks.in_background(lambda: time.sleep(999))",
            "the thread modelstage is running",
        ),
    ],
    ids=["CUDA", "thread"],
)
def test_what_happens_after_the_choice_still_stops_the_fork(code, why, start, tmp_path):
    (tmp_path / "parser.py").write_text(code)
    server = start("--boot", "fork", "--tool-parser-plugin", tmp_path / "parser.py")
    assert server.wait_for_event("boot_fallback", START_TIMEOUT)["why"] == "a fork would not have been safe"
    assert [event["why"] for event in server.result().named("fork_refused")] == [why]
    assert not pids_of("EngineCore", server)
