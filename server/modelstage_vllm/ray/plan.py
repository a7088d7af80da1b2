"""The builders for Ray Serve LLM and Ray Data LLM. They decide once what every node will load.

Ray's LLM libraries are imported late, as they take seconds and a staging task needs none.
"""

import os
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from modelstage.errors import ModelstageError, Reason
from modelstage.proof import prove
from modelstage.staged import StagedModel, is_staged
from modelstage.stores.sources import is_uri
from modelstage_vllm import compat
from modelstage_vllm.api import prepare_engine
from modelstage_vllm.engine.model_checks import unverifiable
from modelstage_vllm.engine.prepare import was_fetched
from modelstage_vllm.engine.setup import with_our_plugin
from modelstage_vllm.ray.nodes import PinnedModel, stage_on_nodes

_TOKENIZING_STAGES = ("ChatTemplateStage", "TokenizeStage", "DetokenizeStage")
_CALLBACK = "modelstage_vllm.ray.callback:StageOnNodes"
_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN")
_NOT_FOR_RAY = {
    "model": "Name the model in model_source.",
    "served_model_name": "Leave it out. Ray Serve uses model_id.",
    "lora_modules": "Ray sends no request to such adapters. Use its dynamic_lora_loading_path.",
}


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    """Ray's own settings, rewritten, and what a node must stage before it acts on them."""

    model_source: str
    engine_kwargs: dict[str, Any]
    runtime_env: dict[str, Any] | None
    pins: tuple[PinnedModel, ...]
    demanded: bool
    """Whether all that the engine loads must be verified."""

    def check_adapters(self, dynamic_lora_loading_path: str | None) -> None:
        if self.demanded and dynamic_lora_loading_path:
            raise unverifiable("An adapter from dynamic_lora_loading_path").replace(
                remedy="Leave it out, or merge the adapter into the model and publish that."
            )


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


def build_openai_app(llm_serving_args: Any) -> Any:
    """`ray.serve.llm.build_openai_app`, with every model passed through `llm_config`."""
    _warn_if_untested()
    from ray.serve import llm

    arguments = dict(llm.LLMServingArgs.model_validate(llm_serving_args))
    arguments["llm_configs"] = [llm_config(config) for config in arguments["llm_configs"]]
    return llm.build_openai_app(arguments)


def llm_config(config: Any) -> Any:
    """From an `LLMConfig` or its dict, a new one whose replicas all stream today's revision of the model.

    `model_source` is an s3:// URI, or a folder or staged directory that every node has. `engine_kwargs`
    takes what `engine_args` takes. Raises ModelstageError.
    """
    _warn_if_untested()
    from ray.serve.llm import LLMConfig

    given = LLMConfig(**dict(config))
    if given.callback_config != LLMConfig.model_fields["callback_config"].default_factory():
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The config of {given.model_id} has a callback_config, and Ray runs only one.",
            "Leave it out: modelstage stages through it.",
        )
    _refuse_secrets(given.deployment_config.get("ray_actor_options", {}).get("runtime_env"))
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
    _warn_if_untested()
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


def make_plan(
    source: object, engine_kwargs: Mapping[str, Any], runtime_env: dict[str, Any] | None
) -> RaySettings:
    """Stages on this node too, so that a bad model is refused before any GPU is claimed."""
    if not isinstance(source, str) or not (is_uri(source) or os.path.isabs(source)):
        raise ModelstageError(
            Reason.BAD_SOURCE,
            f"model_source is {source!r}.",
            "Give an s3:// URI, or the absolute path of a folder or staged directory that every node has.",
        )
    for name, remedy in _NOT_FOR_RAY.items():
        if name in engine_kwargs:
            raise ModelstageError(Reason.BAD_SETTING, f"engine_kwargs has {name}.", remedy)
    _refuse_secrets(runtime_env)

    engine = prepare_engine(source, engine_kwargs)
    arguments, main, pins = dict(engine.arguments), engine.proof, {}
    for given, path in _staged_paths({**engine_kwargs, "model": source}, arguments):
        is_main = path == arguments["model"]
        proof = main if is_main else prove(StagedModel.open(path), main.policy.for_companion())
        fetched = was_fetched(given, proof.staged)
        pins[path] = PinnedModel.of(proof.staged, engine.options, proof.policy, fetched=fetched)
    path = arguments.pop("model")
    del arguments["served_model_name"]
    return RaySettings(
        model_source=path,
        engine_kwargs=arguments,
        runtime_env=_allowing_our_plugin(runtime_env),
        pins=tuple(pins.values()),
        demanded=bool(main.policy.demands),
    )


def _refuse_secrets(runtime_env: Mapping[str, Any] | None) -> None:
    for name in _SECRETS:
        if name in ((runtime_env or {}).get("env_vars") or {}):
            raise ModelstageError(
                Reason.BAD_SETTING,
                f"runtime_env has {name}, which Ray would log and show on its dashboard.",
                "Give each node its credentials: a role, a profile, or the environment of `ray start`.",
            )


def _staged_paths(given: Any, result: Any) -> Iterator[tuple[str, str]]:
    """Each staged directory among the arguments, at any depth, with the name that it was given by."""
    if isinstance(given, Mapping) and isinstance(result, Mapping):
        for key in filter(result.__contains__, given):
            yield from _staged_paths(given[key], result[key])
    elif isinstance(result, str) and os.path.isabs(result) and is_staged(result):
        yield str(given), result


def _allowing_our_plugin(runtime_env: dict[str, Any] | None) -> dict[str, Any] | None:
    """vLLM's Ray workers take their variables from their own node, not from the engine's process."""
    variables = (runtime_env or {}).get("env_vars") or {}
    allowed = variables.get("VLLM_PLUGINS", os.environ.get("VLLM_PLUGINS"))
    if allowed is None:
        return runtime_env
    return {**(runtime_env or {}), "env_vars": {**variables, "VLLM_PLUGINS": with_our_plugin(allowed)}}


def _warn_if_untested() -> None:
    """Call it before importing Ray's LLM libraries, where a wrong pair fails with no word of versions."""
    if not compat.is_tested_on_ray():
        pairs = (f"Ray 2.{ray[1]} with vLLM 0.{vllm[1]}" for ray, vllm in compat.VLLM_BY_RAY.items())
        found = f"Ray {compat.version_of('ray')} with vLLM {compat.version_of('vllm')}"
        warnings.warn(f"modelstage is tested on {' and '.join(pairs)}, and found {found}.", stacklevel=1)
