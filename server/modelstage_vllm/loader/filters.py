"""Leaves unread the tensors that this rank is known to throw away. In doubt, a tensor is read."""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.models.utils import PPMissingLayer

from modelstage.staged import ShardRead


def needed(reads: list[ShardRead], model: Any, model_config: Any) -> list[ShardRead]:
    unused = getattr(model, "is_unused_checkpoint_weight", None) or (lambda name: False)
    elsewhere = _on_another_stage(model, model_config)
    return [
        ShardRead(read.shard, [t for t in read.tensors if not unused(t.name) and not elsewhere(t.name)])
        for read in reads
    ]


def _on_another_stage(model: Any, model_config: Any) -> Callable[[str], bool]:
    modules = model.named_modules(remove_duplicate=False)
    missing = {name for name, module in modules if isinstance(module, PPMissingLayer)}
    if any(
        getattr(c, "tie_word_embeddings", False)
        for c in (model_config.hf_config, model_config.hf_text_config)
    ):
        # A model may fill its head from the embedding, or the reverse. Only numbered layers are sure.
        missing = {name for name in missing if name.rpartition(".")[2].isdecimal()}
    mapper = getattr(model, "hf_to_vllm_mapper", None)

    def elsewhere(name: str) -> bool:
        # Engram tables are named after one layer, and may be used on another stage.
        if not missing or ".engram." in name:
            return False
        parts = ((mapper.map_name(name) if mapper else name) or "").split(".")
        return any(".".join(parts[:length]) in missing for length in range(1, len(parts)))

    return elsewhere
