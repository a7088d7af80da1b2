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


def check(
    staged: StagedModel, model: Any, slots: list[Slot], reported: set[str] | None, *, draft: bool
) -> None:
    """`reported` is what the model's `load_weights` returned. Some return nothing."""
    if empty := list(_unfilled(slots, reported, draft)):
        raise incomplete(staged, model, f"No tensor filled {abbreviate(empty)}")


def incomplete(staged: StagedModel, model: Any, problem: str) -> ModelstageError:
    return ModelstageError(
        Reason.WEIGHTS_INCOMPLETE,
        f"{staged.manifest.source} does not hold all of {type(model).__name__}. {problem[:1000]}.",
        "Upload the missing shard and the index, or the config that belongs to these weights.",
    )


def _unfilled(slots: list[Slot], reported: set[str] | None, draft: bool) -> Iterator[str]:
    def is_filled(slot: Slot) -> bool:
        return bool(slot.parts) or not (reported or set()).isdisjoint(slot.names)

    slots = [slot for slot in slots if not _is_optional(slot, draft)]
    filled_kinds = {_kind(slot) for slot in slots if is_filled(slot)}
    largest = {id(slot.layer): slot for slot in sorted(slots, key=lambda slot: slot.parameter.nbytes)}
    for slot in slots:
        is_weight = largest[id(slot.layer)] is slot
        if is_filled(slot):
            yield from (f"{slot.names[0]} ({part})" for part in slot.missing_parts())
        elif isinstance(slot.layer, LAYERS) and is_weight and reported is not None:
            yield slot.names[0]
        elif _quantizes_as_it_loads(slot.layer):
            continue  # It computes all but its weight.
        elif _kind(slot) in filled_kinds or (reported is not None and _is_untouched_norm(slot)):
            yield slot.names[0]


def _kind(slot: Slot) -> object:
    """Formats differ in which scales and biases they need. But what one layer got, its likes need too."""
    name = re.sub(r"^w(13|2)_", "", slot.names[0].rpartition(".")[2])
    if isinstance(slot.layer, LinearBase | RoutedExperts) and name != "bias":
        return name, *(type(getattr(slot.layer, part, None)) for part in ("quant_method", "scheme"))
    return re.sub(r"\.\d+\.", ".", slot.names[0])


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
