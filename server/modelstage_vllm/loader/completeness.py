"""Refuses a model that the checkpoint did not fill. Without an index, nothing earlier can know.

vLLM's own check passes over every linear layer, the experts, and all of a quantized model.
"""

import re
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.staged import StagedModel
from modelstage_vllm.loader.filling import LAYERS, Slot

# Calibration leaves these out for whatever it never ran, and vLLM then does without.
_ACTIVATION_SCALE = re.compile(r"input_\w*scale\w*$")
_WEIGHT_SCALE = re.compile(r"weight_(global_)?scale(_inv|_2)?|scales")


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
        elif isinstance(slot.layer, LAYERS) and weight is slot and sure:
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
