"""Ray Data configs, as `build_processor` takes them. Ray is not started."""

import asyncio

import pytest

from modelstage import ModelstageError
from modelstage_vllm.ray import build_processor
from testbed.checkpoints import checkpoint, write_files
from testbed.evidence import sealed

# Importing Ray's LLM libraries gives dozens.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dynamic_lora_loading_path", "s3://models/adapters"),
        ("chat_template_stage", {"model_source": "/elsewhere"}),
        ("tokenize_stage", {"model_source": "/elsewhere"}),
        ("detokenize_stage", "as a class"),
    ],
)
def test_what_ray_would_load_by_itself_is_refused_under_a_demand(tmp_path, name, value):
    from ray.data.llm import DetokenizeStageConfig, vLLMEngineProcessorConfig

    config = vLLMEngineProcessorConfig(
        model_source=str(write_files(sealed(checkpoint()), tmp_path / "model")),
        engine_kwargs={"verify": "require"},
        **{name: DetokenizeStageConfig(model_source="/elsewhere") if value == "as a class" else value},
    )
    with pytest.raises(ModelstageError, match=f"evidence_missing.* {name} "):
        build_processor(config)


def test_no_row_may_name_an_adapter_under_a_demand(tmp_path):
    from ray.data.llm import vLLMEngineProcessorConfig

    config = vLLMEngineProcessorConfig(
        model_source=str(write_files(sealed(checkpoint()), tmp_path / "model")),
        engine_kwargs={"verify": "require"},
    )
    actor = object.__new__(build_processor(config).stages["vLLMEngineStage"].fn)  # Without its engine.
    with pytest.raises(ModelstageError, match=r"^evidence_missing: The adapter '/unsigned'"):
        asyncio.run(anext(actor.udf([{"prompt": "Hello", "model": "/unsigned"}])))
