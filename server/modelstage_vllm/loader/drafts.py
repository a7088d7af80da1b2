"""Divides a checkpoint that also holds a draft for multi-token prediction (MTP) between the two models."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from modelstage.model.stages import EMBEDDING, HEAD, MTP, appended_layers, layer_of

_BOTH = (EMBEDDING, HEAD)
# vLLM's drafts that drop their target's tensors only after reading them, each with those that it borrows.
# The layers of these are numbered on from the target's.
NUMBERED = {
    "BailingMoeV25MTPModel": _BOTH,
    "BailingMoeV3MTPModel": _BOTH,
    "DeepSeekMTP": (EMBEDDING,),
    "DeepSeekV4MTP": (),
    "Glm4MoeLiteMTP": (),
    "Glm4MoeMTP": _BOTH,
    "Glm5NextMTP": (),
    "GlmOcrMTP": _BOTH,
    "HYV3MTP": _BOTH,
    "HYV4MTP": _BOTH,
    "KimiK3MTP": (),
    "OpenPanguMTP": (),
    "Step3p5MTP": (EMBEDDING,),
    "Step5MTP": _BOTH,
}
# The layers of these have "mtp" in their names.
NAMED = {
    "DSparkDeepseekV4ForCausalLM": _BOTH,
    "ErnieMTP": _BOTH,
    "Exaone4_5_MTP": _BOTH,
    "ExaoneMoeMTP": _BOTH,
    "InklingMTP": _BOTH,
    "LongCatFlashMTP": (),
    "MiMoMTP": _BOTH,
    "MiMoV2MTP": _BOTH,
    "MiniMaxM3MTP": _BOTH,
    "NemotronShortcutMTP": _BOTH,
    "Qwen4ExpMTP": _BOTH,
}
_TOWER = re.compile(r"(model\.)?(visual|vision_tower|vision_model|audio_tower|audio_encoder)\.")


def of_the_target(draft: Any) -> Callable[[str], bool] | None:
    """Whether a tensor is only the target's. None for a draft whose way of loading is not known here."""
    kind = _loading_class(draft)
    if kind not in NUMBERED | NAMED:
        return None
    own = _appended_layers(getattr(draft, "config", None)) if kind in NUMBERED else range(0)
    if kind in NUMBERED and not own:
        return None
    others = [_TOWER, *(part for part in _BOTH if part not in (NUMBERED | NAMED)[kind])]

    def unused(name: str) -> bool:
        if "mtp" in name:
            return False
        if (layer := layer_of(name)) is not None:
            return layer not in own
        return any(pattern.match(name) for pattern in others)

    return unused


def of_the_draft(target: Any, config: Any) -> Callable[[str], bool] | None:
    """Whether a tensor is a draft's, and the target has no place for it."""
    if not _loading_class(target):
        return None
    members = itertools.chain(target.named_modules(), target.named_parameters(), target.named_buffers())
    names = [name for name, _ in members]
    named = not any("mtp" in name for name in names)
    numbered = set(_appended_layers(config)) - {layer_of(f"{name}.") for name in names}

    def unused(name: str) -> bool:
        # Some checkpoints count the layers of engram tables from one.
        return (named and bool(MTP.search(name))) or (layer_of(name) in numbered and "engram" not in name)

    return unused


def _appended_layers(config: Any) -> range:
    keys = ("num_hidden_layers", "num_nextn_predict_layers")
    return appended_layers(*(getattr(config, key, None) for key in keys))


def _loading_class(model: Any) -> str:
    """The name of the class that defines the model's `load_weights`, if it is one of vLLM's own."""
    kind = next((kind for kind in type(model).__mro__ if "load_weights" in vars(kind)), object)
    return kind.__name__ if kind.__module__.startswith("vllm.") else ""
