"""Refuses a model that the checkpoint did not fill. Without an index, nothing earlier can know.

vLLM's own check passes over every linear layer, the experts, and all of a quantized model. The names that a
model reports cannot tell either: one parameter holds q, k and v, or all the experts of a layer. So we watch
where vLLM's layers receive their tensors.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.staged import StagedModel

_LAYERS = (LinearBase, VocabParallelEmbedding, RoutedExperts)
_ALIGNMENT = 128  # The most rows that vLLM pads to.
_GATE_AND_UP = {"w1", "w3"}
_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"}
# Calibration leaves these out for whatever it never ran, and vLLM then does without.
_ACTIVATION_SCALE = re.compile(r"input_\w*scale\w*$")
_WEIGHT_SCALE = re.compile(r"weight_(global_)?scale(_inv|_2)?|scales")


@dataclass
class Slot:
    """One parameter of the model as it was built, and the parts of it that have arrived."""

    names: list[str]
    """Several if it is tied."""
    layer: Any
    parameter: Any
    parts: set[tuple[Any, Any]] = field(default_factory=set)
    """Each is a shard and an expert. None stands for all."""

    def missing_parts(self) -> list[str]:
        """Of a parameter that was filled in parts. A way of filling it that is not known here lacks none."""
        if not self.parts or (None, None) in self.parts:
            return []
        if isinstance(self.layer, RoutedExperts):
            return self._missing_experts()
        shards = "qkv" if isinstance(self.layer, QKVParallelLinear) else range(len(self.layer.output_sizes))
        arrived = {shard for shard, _ in self.parts}
        if not arrived <= set(shards):
            return []
        sizes = list(zip(shards, self.layer.output_sizes, strict=False))
        if shards != "qkv" and len(sizes) > 2 and self.layer.output_partition_sizes[-1] < _ALIGNMENT:
            sizes.pop()  # Kimi and others pad a layer with one more part, which no checkpoint holds.
        return [f"part {shard}" for shard, size in sizes if size and shard not in arrived]

    def _missing_experts(self) -> list[str]:
        config, shards = self.layer.moe_config, {shard for shard, _ in self.parts}
        if not shards <= _PROJECTIONS.keys():
            return []
        # Some formats give one scale for both.
        if config.is_act_and_mul and shards & _GATE_AND_UP and "scale" not in _name(self):
            shards |= _GATE_AND_UP
        count = config.num_logical_experts  # Those beyond are copies, or shared experts.
        local = [n for n in range(count) if self.layer._map_global_expert_id_to_local_expert_id(n) != -1]
        return [
            f"{_PROJECTIONS[shard]} of expert {expert}"
            for expert in local
            for shard in sorted(shards)
            if not {(shard, None), (shard, expert)} & self.parts
        ]


@contextlib.contextmanager
def watching(model: Any) -> Iterator[list[Slot]]:
    """Within this, the layers' parameters note what they are handed. vLLM lets their loaders be wrapped."""
    slots: dict[int, Slot] = {}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for name, parameter in layer.named_parameters(prefix, recurse=False, remove_duplicate=False):
            slots.setdefault(id(parameter), Slot([], layer, parameter)).names.append(name)
    with contextlib.ExitStack() as cleanup:
        for slot in slots.values():
            loader = getattr(slot.parameter, "weight_loader", default_weight_loader)
            if isinstance(slot.layer, _LAYERS) and loader is not default_weight_loader:
                slot.parameter.weight_loader = noting = _noting(slot, loader)
                cleanup.callback(_restore, slot.parameter, noting, loader)
        yield list(slots.values())


def _restore(parameter: Any, ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
    if getattr(parameter, "weight_loader", None) is ours:
        parameter.weight_loader = theirs


def _noting(slot: Slot, loader: Callable[..., Any]) -> Callable[..., Any]:
    # Not the slot itself: a copy of this function must not keep a parameter that vLLM has replaced.
    parts, axes = slot.parts, max(2, slot.parameter.ndim)
    experts = isinstance(slot.layer, RoutedExperts)
    stacked = isinstance(slot.layer, QKVParallelLinear | MergedColumnParallelLinear)

    @functools.wraps(loader)
    def noting(*args: Any, **kwargs: Any) -> Any:
        def given(position: int, name: str) -> Any:
            return args[position] if position < len(args) else kwargs.get(name)

        if experts:
            all_at_once = given(1, "loaded_weight").ndim >= axes
            parts.add((given(3, "shard_id"), None if all_at_once else given(4, "expert_id")))
        else:
            shards = given(2, "loaded_shard_id") if stacked else None
            parts.update((shard, None) for shard in (shards if isinstance(shards, tuple) else [shards]))
        return loader(*args, **kwargs)

    return noting


def check(
    staged: StagedModel, model: Any, slots: list[Slot], reported: set[str] | None, *, draft: bool
) -> None:
    """`reported` is what the model's `load_weights` returned. Some return nothing."""
    # Without names, a draft may be about to borrow a layer, and a third party's class may have copied one.
    sure = reported is not None or (not draft and type(model).__module__.startswith("vllm."))
    if empty := list(_unfilled(slots, reported, draft, sure=sure)):
        raise incomplete(staged, model, f"No tensor filled {abbreviate(empty)}")


def incomplete(staged: StagedModel, model: Any, problem: str) -> ModelstageError:
    return ModelstageError(
        Reason.WEIGHTS_INCOMPLETE,
        f"{staged.manifest.source} does not hold all of {type(model).__name__}. {problem[:1000]}.",
        "Upload the missing shard and the index, or the config that belongs to these weights.",
    )


def _unfilled(slots: list[Slot], reported: set[str] | None, draft: bool, *, sure: bool) -> Iterator[str]:
    """`sure` says that a weight which was not seen to arrive did not."""

    def is_filled(slot: Slot) -> bool:
        return bool(slot.parts) or not (reported or set()).isdisjoint(slot.names)

    filled_kinds = {_kind(slot) for slot in slots if is_filled(slot)}
    largest = {id(slot.layer): slot for slot in sorted(slots, key=lambda slot: slot.parameter.nbytes)}
    for slot in slots:
        weight = largest[id(slot.layer)]
        if _is_optional(slot, draft):
            if not draft and _kind(slot) not in filled_kinds and _is_static_scale(slot, weight):
                yield slot.names[0]
        elif is_filled(slot):
            yield from (f"{slot.names[0]} ({part})" for part in slot.missing_parts())
        elif isinstance(slot.layer, _LAYERS) and weight is slot and sure:
            yield slot.names[0]
        elif _quantizes_as_it_loads(slot.layer):
            continue  # It computes all but its weight.
        elif (
            _kind(slot) in filled_kinds
            or (is_filled(weight) and _decodes(slot, weight))
            or (reported is not None and _is_untouched_norm(slot))
        ):
            yield slot.names[0]


def _kind(slot: Slot) -> object:
    """Formats differ in which scales and biases they need. But what one layer got, its likes need too."""
    if isinstance(slot.layer, LinearBase | RoutedExperts) and _name(slot) != "bias":
        return _name(slot), *(type(getattr(slot.layer, part, None)) for part in ("quant_method", "scheme"))
    return re.sub(r"\.\d+\.", ".", slot.names[0])


def _name(slot: Slot) -> str:
    return re.sub(r"^w(13|2)_", "", slot.names[0].rpartition(".")[2])


def _decodes(slot: Slot, weight: Slot) -> bool:
    """Whether it is a scale or a zero point, without which a quantized weight means nothing."""
    values, method = weight.parameter, getattr(slot.layer, "quant_method", None)
    is_quantized = values.itemsize == 1 or not values.is_floating_point()
    if not (is_quantized and isinstance(slot.layer, LinearBase | RoutedExperts)):
        return False
    if _name(slot) == "qzeros":  # A symmetric format has a place for them too.
        return _says(getattr(method, "quant_config", None), "zero_point", "has_zp")
    if _name(slot) == "weight_zero_point":
        return type(method).__name__.startswith("CompressedTensors")
    return bool(_WEIGHT_SCALE.fullmatch(_name(slot)))


def _is_static_scale(slot: Slot, weight: Slot) -> bool:
    """Whether a linear layer multiplies its inputs by it. ModelOpt's four-bit kernels may not."""
    if not (isinstance(slot.layer, LinearBase) and _ACTIVATION_SCALE.search(slot.names[0])):
        return False
    method = slot.layer.quant_method
    return (
        _name(slot) == "input_global_scale"
        or _says(method, "act_q_static")
        or _says(getattr(slot.layer, "scheme", None), "is_static_input_scheme")
        or (_says(method, "akey") and weight.parameter.is_floating_point())
    )


def _says(settings: Any, *names: str) -> bool:
    return any(getattr(settings, name, None) for name in names)


def _is_optional(slot: Slot, draft: bool) -> bool:
    return (
        not slot.parameter.numel()
        or isinstance(getattr(slot.layer, "quant_method", None), BaseKVCacheMethod)
        or bool(_ACTIVATION_SCALE.search(slot.names[0]))
        or (draft and isinstance(slot.layer, VocabParallelEmbedding))  # It may borrow its target's.
    )


def _quantizes_as_it_loads(layer: Any) -> bool:
    return bool(getattr(getattr(layer, "quant_method", None), "uses_meta_device", False))


def _is_untouched_norm(slot: Slot) -> bool:
    """By its values too, since nobody checks the report of a model that exists only quantized."""
    values = slot.parameter
    return "Norm" in type(slot.layer).__name__ and (values.is_meta or bool(values.min() == values.max()))
