"""Refuses a model that the checkpoint did not fill. Without an index, nothing earlier can know."""

from typing import Any

from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.staged import StagedModel


def check(
    staged: StagedModel, model: Any, model_config: Any, loaded: set[str], stock: Any, *, strict: bool
) -> None:
    """`strict` adds the layers that vLLM's own check exempts. A draft may borrow those from its target."""
    problem = None
    if strict and (empty := _empty_layers(model, loaded)):
        problem = f"No tensor filled {abbreviate(empty)}"
    elif model_config.quantization is None:
        try:
            stock.track_weights_loading(model, loaded)
        except ValueError as error:
            problem = str(error)[:1000]
    if problem:
        raise ModelstageError(
            Reason.WEIGHTS_INCOMPLETE,
            f"{staged.manifest.source} does not hold all of {type(model).__name__}. {problem}.",
            "Upload the missing shard and the index, or the config that belongs to these weights.",
        )


def _empty_layers(model: Any, loaded: set[str]) -> list[str]:
    # By identity, since a tied parameter is loaded under only one of its names.
    filled = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if name in loaded}
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, LinearBase | VocabParallelEmbedding))
    touched = {name.rpartition(".")[0] for name in loaded}
    return [
        name
        for name, layer in layers
        if name not in touched
        and (parameters := [p for p in layer.parameters() if p.numel()])
        and not any(id(p) in filled for p in parameters)
    ]
