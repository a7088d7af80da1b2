"""The check of an untested release, on the real vLLM."""

import pytest

from modelstage_vllm import compat
from testbed import models
from testbed.process import modelstage
from tests.support.releases import reporting, without

pytestmark = [pytest.mark.contract, pytest.mark.engine]


def test_this_release_is_tested_and_has_all_that_we_would_ask_of_another():
    assert (compat.untested(), compat.missing("adapters")) == ([], [])


def test_the_drain_can_tell_that_the_engine_has_died():
    from vllm.v1.engine.async_llm import AsyncLLM

    assert isinstance(AsyncLLM.errored, property)


def test_serve_names_all_that_a_later_release_lacks_and_nothing_that_it_can_do_without(tmp_path):
    without(
        reporting(tmp_path, vllm="0.99.0+cpu"),
        "model_executor/model_loader/__init__.py:register_model_loader",
        "model_executor/model_loader/default_loader.py:DefaultModelLoader.track_weights_loading",
        "model_executor/models/registry.py:_ModelInfo.from_model_cls",
    )
    result = modelstage("serve", models.llama(), env={"PYTHONPATH": tmp_path}, timeout=300)
    assert (result.code, result.reason, result.named("vllm_importing")) == (2, "bad_setting", []), result
    assert (
        "vLLM 0.99.0+cpu. Missing: "
        "vllm.model_executor.model_loader.default_loader.DefaultModelLoader.track_weights_loading, "
        "vllm.model_executor.model_loader.register_model_loader."
    ) in result.stderr


@pytest.mark.slow
def test_serve_names_what_a_changed_build_of_a_tested_release_lacks(tmp_path):
    without(tmp_path, "model_executor/model_loader/__init__.py:register_model_loader")
    result = modelstage("serve", models.llama(), env={"PYTHONPATH": tmp_path}, timeout=300)
    (failure,) = result.named("failed")
    assert "cannot import name 'register_model_loader'" in failure["message"]
    assert not result.named("boot_fallback")
