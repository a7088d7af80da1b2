"""What a model's headers prove about the modules that an adapter may change.

An adapter names modules as transformers builds them, a checkpoint as they were once saved, and vLLM maps
both to its own. So each answer here may be "not known", and only what is known can refuse an adapter.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from modelstage.model.headers import Tensor

PROJECTIONS = frozenset(
    f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "down", "gate_up")
)
"""Each of these has the width of its model on one side."""
EMBEDDING, HEAD = "embed_tokens", "lm_head"
_USUAL_MODULES = PROJECTIONS | {EMBEDDING, HEAD, "experts", "gate", "router", "w1", "w2", "w3"}
# Releases of transformers add, drop and reorder these, as in model.language_model and language_model.model.
_WRAPPERS = ("model", "language_model", "base_model")
_UNPACKED = ("F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_NUMBERED = re.compile(r"(.+?)\.([0-9]{1,9})(?:\.|$)")

EMBEDDING_SWITCH = "enable_lora_embedding_modules"
_SWITCHES = {
    "enable_tower_connector_lora": "visual|vision_tower|vision_model|audio_tower|multi_modal_projector",
    EMBEDDING_SWITCH: f"{EMBEDDING}|{HEAD}",
}
_PARTS = ("lora_target_modules", "language_model_only")
ARGUMENTS = ("dtype", "lora_dtype", "runner", "convert", "hf_overrides", *_PARTS, *_SWITCHES)
"""Those of vLLM's engine arguments that bear on an adapter."""

Shape = tuple[int, int]
"""Outputs and inputs."""


class BaseModel:
    """One checkpoint, run with the engine's `arguments`. `whole` is false for pre-sharded slices."""

    def __init__(
        self,
        tensors: Iterable[Tensor],
        config: Mapping[str, Any],
        arguments: Mapping[str, Any] = {},
        *,
        whole: bool = True,
    ) -> None:
        self._given = {name: str(arguments[name]) for name in ARGUMENTS if arguments.get(name)}
        self._blocks: set[str] = set()
        self._shapes: dict[str, set[Shape | None]] = defaultdict(set)
        self._layers: dict[str, int] = defaultdict(int)
        self._parts: set[str] = set()
        self._configs = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
        self._sizes: set[int] = set()
        usual = set()
        for tensor in tensors:
            name = _key(tensor.name)
            self._parts.update(parts := name.split("."))
            self._sizes.update(tensor.shape)
            if parts[-2:-1] and parts[-2] in PROJECTIONS:
                self._blocks.add(_block(tensor.name.rpartition(".")[0]))
            if len(tensor.shape) > 1:
                usual.add(not _USUAL_MODULES.isdisjoint(parts))
            if numbered := _NUMBERED.match(name):
                self._layers[numbered[1]] = max(self._layers[numbered[1]], int(numbered[2]) + 1)
            if whole and parts[-1] == "weight":
                self._shapes[name.removesuffix(".weight")].add(_true_shape(tensor))
        self._only_usual_modules = usual == {True}
        self._has_matrices = bool(usual)

    @property
    def is_float16(self) -> bool:
        """Whether vLLM computes the model or its adapters in it. Any other type reaches 1e38."""
        stored = [each.get("dtype") or each.get("torch_dtype") for each in self._configs]
        asked = self._given.get("dtype", "auto")
        types = [*(stored if asked == "auto" else [asked]), self._given.get("lora_dtype")]
        return any(each in ("float16", "half", "torch.float16") for each in types)

    @property
    def takes_parts(self) -> bool:
        """Whether the user has told vLLM to leave out parts of every adapter."""
        return not self._given.keys().isdisjoint(_PARTS)

    def missing_flag(self, module: str) -> str | None:
        """Without which vLLM would pass over the module."""
        needed = (
            name for name, modules in _SWITCHES.items() if re.search(rf"(^|\.)({modules})(\.|$)", module)
        )
        name = next((name for name in needed if name not in self._given), None)
        return f"--{name.replace('_', '-')}" if name and self._has_matrices and not self.takes_parts else None

    def is_misnamed(self, module: str) -> bool:
        """vLLM passes over such a module in silence. torch.compile, DDP and FSDP each add a name."""
        parts = module.split(".")
        if any((part.startswith("_") or part == "module") and part not in self._parts for part in parts):
            return True
        # Beyond this, it is certain only of a model like Llama, and where vLLM maps no names.
        plain = {each.removeprefix("model.").partition(".")[0] for each in self._blocks} == {"layers"}
        mapped = "expert" in module or module.startswith("model.language_model.")
        if mapped or not (plain and self._only_usual_modules and parts[-1] in PROJECTIONS):
            return False
        names = {_block(module), *([f"model.{_block(module)}"] if self._may_pool() else [])}
        return names.isdisjoint(f"model.{each.removeprefix('model.')}" for each in self._blocks)

    def _may_pool(self) -> bool:
        """vLLM then also takes the names of a model without a head."""
        asked = {self._given.get("runner"), self._given.get("convert")} & {"pooling", "embed", "classify"}
        generates = "ForCausalLM" in str(self._configs[0].get("architectures"))
        return bool(asked) or "hf_overrides" in self._given or not generates

    def shapes_of(self, module: str) -> list[Shape]:
        """Empty if it is not known. A head that is not stored is tied to the embedding."""
        key = _key(module)
        found = self._shapes.get(key) or (self._shapes.get(EMBEDDING) if key == HEAD else None) or {None}
        return [] if None in found else sorted(filter(None, found))

    def is_in_layers(self, module: str) -> bool:
        """Whether it is in a stack of layers that the checkpoint has under the same name."""
        numbered = _NUMBERED.match(_key(module))
        return bool(numbered and numbered[1] in self._layers)

    def missing_layer(self, module: str) -> int | None:
        """How many layers there are, if the module is in a later one."""
        numbered = _NUMBERED.match(_key(module))
        if not numbered or numbered[1] not in self._layers:
            return None
        # Layers that share their weights are stored once, and a copy may leave out the draft's layers.
        count = max(self._layers[numbered[1]], self.setting("num_hidden_layers"))
        return count if int(numbered[2]) >= count + self.setting("num_nextn_predict_layers") else None

    def lacks(self, kind: str) -> bool:
        """Certain only of a model like Llama, whose modules have the usual names in vLLM too."""
        return self._only_usual_modules and kind not in _USUAL_MODULES and kind not in self._parts

    def has_none_of(self, sizes: Iterable[int]) -> bool:
        """In any tensor. The norms have the model's width, however the matrices are packed or sliced."""
        return self._has_matrices and self._sizes.isdisjoint(sizes)

    def setting(self, name: str) -> int:
        """From config.json, or 0."""
        return max((each[name] for each in self._configs if isinstance(each.get(name), int)), default=0)


def _key(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _block(module: str) -> str:
    """What holds the module, in any layer."""
    return re.sub(r"\.[0-9]+\.", ".N.", module).rpartition(".")[0]


def _true_shape(tensor: Tensor) -> Shape | None:
    """Integers may be packed, and bitsandbytes keeps its bytes in one column of any type."""
    if tensor.dtype not in _UNPACKED or len(tensor.shape) != 2 or tensor.shape[1] == 1:
        return None
    return tensor.shape[0], tensor.shape[1]
