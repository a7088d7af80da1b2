"""The arguments themselves. tests/end_to_end runs an engine on them."""

import asyncio
import gc
import os
import typing
from pathlib import Path

import pytest

from modelstage import ModelstageError, Reason, StagedModel, stage
from modelstage.options import OPTION_NAMES, StreamOptions
from modelstage_vllm import engine_args
from testbed.checkpoints import checkpoint, shard, write_files
from tests.fetcher.outcomes import logged


@pytest.fixture
def uri(bucket, setenv):
    setenv(bucket.store.env)
    return bucket.upload(checkpoint(), "org/tiny")


def test_the_staged_directory_outlives_every_object_and_keeps_its_path(uri):
    path = engine_args(uri)["model"]
    gc.collect()
    assert (Path(path) / "config.json").is_file()
    assert engine_args(f"{uri}/")["model"] == path


def test_our_options_and_vllms_arguments_are_told_apart(uri, tmp_path):
    extra = {"concurrency": 4}
    arguments = engine_args(
        uri, cache_dir=tmp_path, timeout=9, max_model_len=64, model_loader_extra_config=extra
    )
    staged = StagedModel.open(arguments["model"])
    assert staged.path.is_relative_to(tmp_path)
    assert arguments == {
        "model": str(staged.path),
        "load_format": "modelstage",
        "served_model_name": "tiny",
        "max_model_len": 64,
        "model_loader_extra_config": {
            "concurrency": 4,
            "modelstage": {"timeout": "9", "expect_revision": staged.revision, "pin": "", "local_ranks": "1"},
        },
    }
    assert extra == {"concurrency": 4}
    assert engine_args(staged, served_model_name="mine")["served_model_name"] == "mine"


def test_it_works_inside_an_event_loop_and_lets_our_plugin_load(uri, setenv):
    async def main():
        return engine_args(uri)

    setenv({"VLLM_PLUGINS": ""})
    assert asyncio.run(main())["load_format"] == "modelstage"
    assert os.environ["VLLM_PLUGINS"] == "modelstage"


def test_companions_are_checked_before_any_engine_exists(uri, bucket):
    adapter = bucket.upload({"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["a"])}, "lora")
    assert engine_args(uri, lora_modules={"a": adapter})["enable_lora"] is True
    for wrong, reason in [
        ({"lora_modules": {"a": uri}}, Reason.WRONG_KIND),
        ({"speculative_config": {"model": adapter}}, Reason.WRONG_KIND),
        ({"tokenizer": adapter}, Reason.MODEL_NOT_FOUND),
        ({"load_format": "auto"}, Reason.BAD_SETTING),
    ]:
        with pytest.raises(ModelstageError) as caught:
            engine_args(uri, **wrong)
        assert caught.value.reason is reason


def test_a_folder_is_staged_elsewhere(tmp_path, home):
    source = write_files(checkpoint(), tmp_path / "tiny")
    arguments = engine_args(source)
    assert Path(arguments["model"]).is_relative_to(home)
    assert arguments == engine_args(source.as_uri()) == engine_args(Path(arguments["model"]).as_uri())
    assert arguments["served_model_name"] == "tiny"


def test_every_option_of_the_python_api_is_a_typed_keyword():
    for_the_commands = {"sidecar", "listen", "head_start", "termination_log", "grace_period"}
    for_the_commands |= {"warm_cache", "warm_cache_read_only", "sign_key", "pipeline_stage"}
    hints = typing.get_type_hints(engine_args)
    for_the_commands |= {"adapters", "adapters_size", "replace"}
    assert hints.keys() - {"model", "overrides", "return"} == OPTION_NAMES - for_the_commands
    assert typing.get_type_hints(StreamOptions) | {"boot": hints["boot"]} == {
        name: hints[name] for name in OPTION_NAMES - for_the_commands
    }


def test_an_option_of_the_commands_is_named_in_a_warning_and_kept_from_vllm(uri, setenv, caplog):
    setenv({"MODELSTAGE_LISTEN": ":9400"})  # A variable may be meant for another process.
    plain = engine_args(uri, sidecar=None, boot="auto")
    assert not logged(caplog, "options_ignored")
    assert engine_args(uri, warm_cache="/warm", grace_period=5, head_start=0) == plain
    (warning,) = logged(caplog, "options_ignored")
    assert warning["options"] == ["grace_period", "head_start", "warm_cache"]


def test_a_staged_companion_is_checked_where_it_is(uri, bucket, tmp_path):
    draft = stage(bucket.upload(checkpoint(seed=1), "draft"), tmp_path / "draft")
    assert engine_args(uri, spec_model=draft.path.as_uri())["spec_model"] == str(draft.path)
    (draft.path / "config.json").write_text("{}")
    with pytest.raises(ModelstageError, match=r"^stage_damaged"):
        engine_args(uri, spec_model=str(draft.path))


def test_a_boot_method_is_passed_to_vllm_unless_the_user_has_set_one(uri):
    engine_args(uri, boot="spawn")
    engine_args(uri, boot="fork")
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
