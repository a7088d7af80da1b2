"""Leaves unread the tensors that this rank is known to throw away. In doubt, a tensor is read.

On an untested vLLM none is skipped, so what only the skipping needs of vLLM is imported late.
"""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config_or_none

from modelstage.model.layout import HF_INDEX
from modelstage.staged import ShardRead, StagedModel
from modelstage_vllm import compat
from modelstage_vllm.loader import drafts
from modelstage_vllm.loader.weight_files import stock_loader

Unused = Callable[[str], bool]
"""Whether the tensor of this name would be thrown away."""


def in_any_load(model: Any, model_config: Any) -> Unused:
    """All that a reload skips. Experts may have moved by then, and vLLM also lists a checkpoint by one."""
    if not compat.is_tested():
        return _either()
    return _either(
        getattr(model, "is_unused_checkpoint_weight", None), _on_another_stage(model, model_config)
    )


def in_first_load(
    staged: StagedModel, model: Any, model_config: Any, load_config: Any, *, draft: bool
) -> Unused:
    if not compat.is_tested():
        return _either()
    from modelstage_vllm.loader import routes

    stock = stock_loader(load_config)
    rules = [_other_experts(stock, model, model_config), in_any_load(model, model_config)]
    if draft or model_config.runner_type == "draft":
        # Not by its mapper: some drafts note the names that they drop, to decide what to borrow.
        return _either(*rules, drafts.of_the_target(model))
    return _either(
        *rules,
        _in_language_shards(stock, staged, model, model_config),
        drafts.of_the_draft(model, model_config.hf_text_config),
        routes.dropped_by(model),
    )


def without(reads: list[ShardRead], names: set[str]) -> list[ShardRead]:
    return [ShardRead(read.shard, [t for t in read.tensors if t.name not in names]) for read in reads]


def _either(*rules: Unused | None) -> Unused:
    given = [rule for rule in rules if rule]
    return lambda name: any(rule(name) for rule in given)


def _other_experts(stock: Any, model: Any, model_config: Any) -> Unused | None:
    """--enable-ep-weight-filter, by the default loader's own code."""
    from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

    if get_current_vllm_config_or_none() is None:
        return None
    takes_model = "model" in inspect.signature(stock._init_ep_weight_filter).parameters  # Not in vLLM 0.32.
    stock._init_ep_weight_filter(*([model] if takes_model else []), model_config)
    local = stock.local_expert_ids
    return None if local is None else lambda name: should_skip_weight(name, local)


def _in_language_shards(stock: Any, staged: StagedModel, model: Any, model_config: Any) -> Unused | None:
    """--mm-encoder-only, by the default loader's own code. It knows only whole shards."""
    from vllm.model_executor.model_loader.weight_utils import filter_mm_encoder_only_safetensors_files

    stock._init_mm_encoder_only_weight_filter(model, model_config)
    if not (prefixes := stock._encoder_only_lm_prefixes):
        return None
    paths = {str(staged.path / path): path for path in staged.main_shards}
    kept = filter_mm_encoder_only_safetensors_files(
        list(paths), str(staged.path), HF_INDEX, prefixes, weights_mapper=stock._encoder_only_weights_mapper
    )
    dropped = staged.reads([path for file, path in paths.items() if file not in kept])
    return {tensor.name for read in dropped for tensor in read.tensors}.__contains__ if kept else None


def _on_another_stage(model: Any, model_config: Any) -> Unused:
    from vllm.model_executor.models.utils import PPMissingLayer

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
