import os

import pytest

from modelstage_vllm import engine_args
from testbed.checkpoints import checkpoint, write_files
from testbed.engine import engine_environment, engine_flags
from testbed.process import MODELSTAGE, free_port
from tests.server.serve.launching import launched

WEEK = 7 * 24 * 3600
READY = "VLLM_ENGINE_READY_TIMEOUT_S"
GLOO, NCCL = "cpu_distributed_timeout_seconds", "distributed_timeout_seconds"


@pytest.fixture
def model(tmp_path):
    return write_files(checkpoint(), tmp_path / "tiny")


@pytest.mark.parametrize(
    ("given", "ready", "timeouts"),
    [
        ({}, None, {}),
        ({"pipeline_parallel_size": 2}, None, {GLOO: WEEK}),
        ({"data_parallel_size": 2}, str(WEEK), {GLOO: WEEK}),
        ({"data_parallel_size": 2, "spec_model": "org/draft"}, str(WEEK), {GLOO: WEEK, NCCL: WEEK}),
        ({"data_parallel_size": 2, "enable_fault_tolerance": True}, str(WEEK), {}),
    ],
)
def test_only_a_wait_that_a_slow_load_could_outlast_is_lengthened(given, ready, timeouts, model):
    arguments = engine_args(model, **given)
    assert os.environ.get(READY) == ready
    assert {name: arguments[name] for name in (GLOO, NCCL) if name in arguments} == timeouts


def test_the_users_own_timeouts_stay(model, setenv):
    setenv({READY: "90"})
    assert engine_args(model, data_parallel_size=2, **{GLOO: 60})[GLOO] == 60
    assert os.environ[READY] == "90"


@pytest.mark.parametrize(
    ("flags", "env", "gloo"),
    [
        (["-dp", 2], {}, [str(WEEK)]),
        (["-dp", 2, "--cpu-distributed-timeout", 60], {}, ["60"]),
        (["--api-server-count", 2], {}, []),
        ([], {"VLLM_USE_RUST_FRONTEND": "1"}, []),
    ],
)
def test_a_front_end_in_a_process_of_its_own_waits_as_long_as_the_load_takes(flags, env, gloo, model):
    command = [MODELSTAGE, "serve", model, *flags, *engine_flags(free_port())]
    with launched(command, engine_environment() | env) as (_, given, variables):
        assert variables[READY] == str(WEEK)
        assert [given[n + 1] for n, flag in enumerate(given) if flag.startswith("--cpu-dist")] == gloo
