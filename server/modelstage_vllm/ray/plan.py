"""Decides once, where the application or the job is built, what every node will load."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.proof import prove
from modelstage.staged import StagedModel, is_staged
from modelstage.stores.sources import is_uri
from modelstage_vllm import compat
from modelstage_vllm.api import prepare_engine
from modelstage_vllm.engine.model_checks import unverifiable
from modelstage_vllm.engine.prepare import was_fetched
from modelstage_vllm.engine.setup import with_our_plugin
from modelstage_vllm.ray.nodes import PinnedModel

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
    refuse_secrets(runtime_env)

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


def refuse_secrets(runtime_env: Mapping[str, Any] | None) -> None:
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


def warn_if_untested() -> None:
    """Call it before importing Ray's LLM libraries, where a wrong pair fails with no word of versions."""
    if not compat.is_tested_on_ray():
        pairs = (f"Ray 2.{ray[1]} with vLLM 0.{vllm[1]}" for ray, vllm in compat.VLLM_BY_RAY.items())
        found = f"Ray {compat.version_of('ray')} with vLLM {compat.version_of('vllm')}"
        warnings.warn(f"modelstage is tested on {' and '.join(pairs)}, and found {found}.", stacklevel=1)
