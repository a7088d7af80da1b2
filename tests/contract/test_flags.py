"""What `serve` and `engine_args` assume about vLLM's arguments."""

import dataclasses

import pytest

from modelstage.cli import serve
from modelstage.options import OPTION_NAMES
from modelstage_vllm import engine_args
from modelstage_vllm.boot.handover import USAGE_ERROR
from modelstage_vllm.engine.flags import NAMES, Flags
from modelstage_vllm.engine.setup import expected_local_ranks, lengthen_timeouts
from testbed import models

pytestmark = [pytest.mark.contract, pytest.mark.engine]


@pytest.fixture(scope="module")
def parser():
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def test_no_flag_of_ours_is_one_of_vllms(parser):
    ours = {flag for parameter in serve.params for flag in parameter.opts if flag.startswith("--")}
    assert "--timeout" in ours
    assert "--revision" in parser._option_string_actions
    assert not ours & parser._option_string_actions.keys()


def test_the_flags_that_decide_the_boot_exist(parser):
    from modelstage_vllm.boot.forks import FORKING_VALUES, SPAWNING_FLAGS

    names = [*SPAWNING_FLAGS, *FORKING_VALUES, "no-numa-bind", "uds"]
    assert {f"--{name}" for name in names} <= parser._option_string_actions.keys() & NAMES.keys()
    defaults = vars(parser.parse_args(["model"]))
    assert all(defaults[name.replace("-", "_")] in (None, *values) for name, values in FORKING_VALUES.items())


def test_a_mistyped_flag_has_its_own_exit_code(parser):
    with pytest.raises(SystemExit) as raised:
        parser.parse_args(["model", "--max-modle-len", "5"])
    assert raised.value.code == USAGE_ERROR


def test_the_users_middleware_joins_ours_and_the_last_size_wins(parser):
    flags = ["--middleware=ours.A", "--middleware", "theirs.B", "--pipeline-parallel-size=3", "-pp", "1"]
    parsed = parser.parse_args(["model", *flags])
    assert (parsed.middleware, parsed.pipeline_parallel_size, parsed.port) == (
        ["ours.A", "theirs.B"],
        1,
        8000,
    )


def test_engine_args_are_vllms_and_hide_none_of_them(staged):
    from vllm import AsyncEngineArgs

    arguments = AsyncEngineArgs(**engine_args(staged(models.llama()).path, timeout=5, max_model_len=64))
    assert arguments.create_model_config().served_model_name == "model"
    assert arguments.create_load_config().load_format == "modelstage"
    assert not OPTION_NAMES & {field.name for field in dataclasses.fields(AsyncEngineArgs)}


@pytest.mark.parametrize(
    "theirs",
    [
        ["--model-loader-extra-config", '{"concurrency": 4}'],
        ["--model-loader-extra", '{"concurrency": 4}'],
        ["--model_loader_extra_config.concurrency=4"],
        [
            "--model-loader-extra-config",
            '{"distributed": true}',
            "--model-loader-extra-config.concurrency",
            "4",
        ],
    ],
)
def test_our_options_join_the_users_loader_config_in_each_of_its_forms(parser, theirs):
    flags, ours = Flags(theirs), {"timeout": "7.0", "expect_revision": "12345678"}
    flags.replace_member("model-loader-extra-config", "modelstage", ours)
    before, after = (
        parser.parse_args(["model", *line]).model_loader_extra_config for line in (theirs, flags.arguments)
    )
    assert before == {"concurrency": 4}
    assert after == before | {"modelstage": ours}


def test_our_options_are_no_part_of_vllms_cache_keys():
    from vllm.config import LoadConfig

    ours = LoadConfig(model_loader_extra_config={"modelstage": {"state_dir": "/new/each/start"}})
    key = getattr(LoadConfig, "compile_factors", None) or LoadConfig.compute_hash  # vLLM 0.35, or 0.32
    assert key(ours) == key(LoadConfig())


@pytest.mark.parametrize(
    "sizes",
    [{"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "nnodes": 2}],
)
def test_we_expect_as_many_local_ranks_as_vllm_starts(sizes):
    from vllm.config import ParallelConfig

    parallel = ParallelConfig(distributed_executor_backend="mp", **sizes)
    assert expected_local_ranks(lambda name: getattr(parallel, name)) == parallel.local_world_size == 2


def test_the_timeouts_that_we_lengthen_are_the_ones_that_vllm_reads(parser):
    import zmq
    from vllm import AsyncEngineArgs, envs

    added = lengthen_timeouts({"data_parallel_size": 2, "spec_model": "draft"}.get)
    line = [f"--{name}={seconds}" for name, seconds in added.items()]
    parsed = AsyncEngineArgs.from_cli_args(parser.parse_args(["model", *line]))
    seconds = envs.environment_variables["VLLM_ENGINE_READY_TIMEOUT_S"]()
    assert seconds == parsed.distributed_timeout_seconds == parsed.cpu_distributed_timeout_seconds > 86_400
    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        assert socket.poll(seconds * 1000, zmq.POLLOUT)
