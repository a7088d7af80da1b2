"""The builders for Ray Serve LLM and Ray Data LLM.

Ray's LLM libraries are imported late, as they take seconds and a staging task needs none.
"""

from collections.abc import AsyncIterator
from typing import Any

import ray

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.engine.model_checks import unverifiable
from modelstage_vllm.ray.nodes import stage_on_nodes
from modelstage_vllm.ray.plan import RaySettings, make_plan, refuse_secrets, warn_if_untested

_TOKENIZING_STAGES = ("ChatTemplateStage", "TokenizeStage", "DetokenizeStage")
_CALLBACK = "modelstage_vllm.ray.callback:StageOnNodes"


def build_openai_app(llm_serving_args: Any) -> Any:
    """`ray.serve.llm.build_openai_app`, with every model passed through `llm_config`."""
    warn_if_untested()
    from ray.serve import llm

    arguments = dict(llm.LLMServingArgs.model_validate(llm_serving_args))
    arguments["llm_configs"] = [llm_config(config) for config in arguments["llm_configs"]]
    return llm.build_openai_app(arguments)


def llm_config(config: Any) -> Any:
    """From an `LLMConfig` or its dict, a new one whose replicas all stream today's revision of the model.

    `model_source` is an s3:// URI, or a folder or staged directory that every node has. `engine_kwargs`
    takes what `engine_args` takes. Raises ModelstageError.
    """
    warn_if_untested()
    from ray.serve.llm import LLMConfig

    given = LLMConfig(**dict(config))
    if given.callback_config != LLMConfig.model_fields["callback_config"].default_factory():
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The config of {given.model_id} has a callback_config, and Ray runs only one.",
            "Leave it out: modelstage stages through it.",
        )
    refuse_secrets(given.deployment_config.get("ray_actor_options", {}).get("runtime_env"))
    plan = make_plan(given.model_loading_config.model_source, given.engine_kwargs, given.runtime_env)
    plan.check_adapters(given.lora_config and given.lora_config.dynamic_lora_loading_path)
    changes = {
        "model_loading_config": dict(given.model_loading_config) | {"model_source": plan.model_source},
        "engine_kwargs": plan.engine_kwargs,
        "runtime_env": plan.runtime_env,
        "callback_config": {"callback_class": _CALLBACK, "callback_kwargs": {"pins": plan.pins}},
    }
    return LLMConfig(**dict(given) | changes)


def build_processor(config: Any, *args: Any, **kwargs: Any) -> Any:
    """`ray.data.llm.build_processor` for a `vLLMEngineProcessorConfig`. Every row meets today's revision.

    `model_source` is an s3:// URI, or a folder or staged directory that every node has. `engine_kwargs`
    takes what `engine_args` takes. Raises ModelstageError.
    """
    warn_if_untested()
    from ray.data import llm

    if not isinstance(config, llm.vLLMEngineProcessorConfig):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The config is a {type(config).__name__}.",
            "Pass a ray.data.llm.vLLMEngineProcessorConfig.",
        )
    plan = make_plan(config.model_source, config.engine_kwargs, config.runtime_env)
    plan.check_adapters(config.dynamic_lora_loading_path)
    if plan.demanded:
        _refuse_other_tokenizers(config)
    changes = {name: getattr(plan, name) for name in ("model_source", "engine_kwargs", "runtime_env")}
    processor = llm.build_processor(config.model_copy(update=changes, deep=True), *args, **kwargs)

    tokenizer = plan.engine_kwargs.get("tokenizer")
    for name, stage in processor.stages.items():
        arguments = stage.fn_constructor_kwargs
        # Ray would tokenize with the model's own files, whatever the engine is told.
        if tokenizer and name in _TOKENIZING_STAGES and arguments["model"] == plan.model_source:
            arguments["model"] = tokenizer
        # A copy, because assigning to a stage validates it again, which forgets its placement.
        processor.stages[name] = stage.model_copy(update={"fn": _staging_first(stage.fn, plan)})
    return processor


def _refuse_other_tokenizers(config: Any) -> None:
    for name in ("chat_template_stage", "tokenize_stage", "detokenize_stage"):
        stage = getattr(config, name)  # A bool, a dict, or Ray's class.
        if not isinstance(stage, bool) and dict(stage).get("model_source"):
            raise unverifiable(f"The model_source of {name}").replace(
                remedy="Leave it out, and give the tokenizer's URI as tokenizer in engine_kwargs."
            )


def _staging_first(actor: Any, plan: RaySettings) -> Any:
    """Ray Data has no hook before a stage reads the model, and may start its actors on any node."""

    class Staging(actor):  # type: ignore[misc]
        """The same actor, which first stages on its nodes."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            stage_on_nodes(plan.pins, ray.util.get_current_placement_group())
            super().__init__(*args, **kwargs)

        async def udf(self, rows: list[dict[str, Any]]) -> AsyncIterator[dict[str, Any]]:
            for row in rows if plan.demanded else ():
                if row.get("model", plan.model_source) != plan.model_source:  # Ray takes it for an adapter.
                    what = f"The adapter {row['model']!r}, which a row names as its model,"
                    remedy = "Drop that column, or merge the adapter into the model and publish that."
                    raise unverifiable(what).replace(remedy=remedy)
            async for row in super().udf(rows):
                yield row

    Staging.__name__ = Staging.__qualname__ = actor.__name__  # Progress bars and metrics show it.
    return Staging
