"""Which parts of which parameters a load fills, seen where vLLM's layers receive their tensors.

The names that a model reports cannot tell: one parameter holds q, k and v, or all the experts of a layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

LAYERS = (LinearBase, VocabParallelEmbedding, RoutedExperts)
_ALIGNMENT = 128  # The most rows that vLLM pads to.
_GATE_AND_UP = {"w1", "w3"}
_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"}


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
        if (
            config.is_act_and_mul
            and shards & _GATE_AND_UP
            and "scale" not in self.names[0].rpartition(".")[2]
        ):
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
            if isinstance(slot.layer, LAYERS) and loader is not default_weight_loader:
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
