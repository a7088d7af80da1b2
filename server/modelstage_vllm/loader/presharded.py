"""Pre-sharded checkpoints, through vLLM's own sharded loader with our stream beneath it."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from modelstage.errors import ModelstageError, Reason
from modelstage.staged import ShardRead, StagedModel
from modelstage_vllm.engine.model_checks import check_ranks


def load(
    staged: StagedModel,
    model: Any,
    model_config: Any,
    load_config: Any,
    stream: Callable[[StagedModel, list[ShardRead]], Iterator[tuple[str, Any]]],
) -> None:
    check_ranks(staged, stages=get_pp_group().world_size, ranks=get_tp_group().world_size)

    class Loader(ShardedStateLoader):  # type: ignore[misc]
        """Reads through our stream."""

        def iterate_over_files(self, paths: list[str]) -> Iterator[tuple[str, Any]]:
            # It found this rank's files by their staged headers.
            reads = staged.reads(sorted(os.path.basename(path) for path in paths))
            names = {tensor.name for read in reads for tensor in read.tensors}
            embeddings = _untied_embeddings(model, model_config, names)
            for name, tensor in stream(staged, reads):
                yield name, tensor
                if name.endswith("lm_head.weight"):
                    yield from ((embedding, tensor) for embedding in embeddings)

    config = dataclasses.replace(load_config, load_format="sharded_state", model_loader_extra_config={})
    try:
        Loader(config).load_weights(model, model_config)
    except (KeyError, ValueError) as error:
        raise ModelstageError(
            Reason.WEIGHTS_INCOMPLETE,
            f"The pre-sharded files of {staged.manifest.source} do not fit this model: {str(error)[:1000]}.",
            "Upload every part, saved by this version of vLLM with these settings.",
        ) from None


def _untied_embeddings(model: Any, model_config: Any, names: set[str]) -> list[str]:
    """A saved state holds tied embeddings once, as the head. Seeing that header, vLLM has untied them."""
    if not model_config.word_embeddings_untied_by_checkpoint:
        return []
    shapes = {n: m.weight.shape for n, m in model.named_modules() if isinstance(m, VocabParallelEmbedding)}
    heads = {shape for name, shape in shapes.items() if name.endswith("lm_head")}
    return [
        f"{name}.weight" for name, shape in shapes.items() if shape in heads and f"{name}.weight" not in names
    ]
