"""Ray Serve LLM. Its libraries are imported late, as they take seconds and a staging task needs none."""

from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.ray.plan import make_plan, refuse_secrets
from modelstage_vllm.ray.versions import warn_if_untested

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
