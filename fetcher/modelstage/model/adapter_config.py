"""What rules an adapter out for any model. tests/contract holds these rules to vLLM's own."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.contents import shorten
from modelstage.model.headers import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DEFAULT_MAX_RANK = 16
MAX_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's --max-lora-rank takes."""
HEADS = ("classifier", "score")
"""The only modules that an adapter may replace whole."""

_REQUIRED = ("r", "lora_alpha", "target_modules")
_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "replicated layers",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
}
# Any other way to initialise an adapter, such as PiSSA, also changes the base model's weights.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")


def parse_config(data: bytes) -> dict[str, Any]:
    """Empty if it is no JSON object, which staging reports with the line at fault."""
    try:
        config = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def check_not_empty(tensors: Sequence[Tensor], path: str) -> None:
    """DeepSpeed's ZeRO-3 and FSDP leave such a file if the weights were not gathered before the save."""
    hollow = next((tensor for tensor in tensors if 0 in tensor.shape), None)
    if hollow or not tensors:
        why = f"{shorten(hollow.name)} has the shape {list(hollow.shape)}" if hollow else "it has no tensors"
        raise ModelstageError(
            Reason.ADAPTER_INCOMPATIBLE,
            f"{path} holds no adapter. It is empty: {why}.",
            "Save it again. Under DeepSpeed's ZeRO-3 or FSDP, gather its weights first.",
            path=path,
        )


def unsupported_feature(config: Mapping[str, Any]) -> str | None:
    """A sentence about the first thing in the config that vLLM cannot run."""
    if missing := [key for key in _REQUIRED if key not in config]:
        kind = shorten(str(config.get("peft_type", "LORA")))
        why = "" if kind == "LORA" else f" It is of the type {kind}, and vLLM runs only LoRA."
        return f"Its {ADAPTER_CONFIG} lacks {', '.join(missing)}.{why}"
    if not isinstance(config["r"], int | float) or config["r"] <= 0:
        return f"Its rank r is {shorten(repr(config['r']))}, which is no positive number."
    try:
        scale_of("", config)
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error):
        return "Its lora_alpha, alpha_pattern or rank_pattern is not what PEFT writes."
    for key, feature in _FEATURES.items():
        if config.get(key):
            return f"It sets {key}, and vLLM does not support {feature}."
    if config.get("bias", "none") != "none":
        return "It sets bias, and vLLM does not support biases."
    saved = config.get("modules_to_save")
    if isinstance(saved, list) and (whole := [shorten(str(name)) for name in saved if name not in HEADS]):
        return f"Its modules_to_save replaces {abbreviate(whole)}, and vLLM can replace only a classifier."
    if isinstance(init := config.get("init_lora_weights"), str) and init.lower() not in _PLAIN_INITS:
        return f"Its init_lora_weights is {shorten(init)!r}, which expects changed base weights."
    return None


def scale_of(module: str, config: Mapping[str, Any]) -> float:
    """What the product of the module's matrices is multiplied by. It tries every pattern."""

    def setting(default: str, patterns: str) -> float:
        values = {key: math.fabs(value) for key, value in (config.get(patterns) or {}).items()}
        matches = [value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", module)]
        return matches[0] if matches else math.fabs(config[default])

    rank = setting("r", "rank_pattern")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def declared_rank(config: Mapping[str, Any]) -> int:
    """The highest of `r` and of the ranks for single modules."""
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)
