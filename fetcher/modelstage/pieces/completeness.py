"""Which pieces a start on this node needs, as far as that is known before vLLM has built the model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from modelstage.model.contents import read_members
from modelstage.model.stages import TEXT_CONFIGS, in_a_draft, loaded_by
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import Piece, cut, pieces_with
from modelstage.staged import StagedModel
from modelstage.status.records import Stages

_CONFIG = "config.json"
_CONFIG_MEMBERS = ("num_hidden_layers", "num_nextn_predict_layers", "tie_word_embeddings", *TEXT_CONFIGS)


def tensors_of(
    staged: StagedModel, stages: Stages | None, *, drafts: bool = True
) -> Callable[[str], bool] | None:
    """Whether these pipeline stages load a tensor. None if the config does not tell."""
    config = functools.cache(lambda: _config(staged))
    is_loaded: Callable[[str], bool] | None = _every_tensor
    if stages and len(stages.local) != stages.size:
        is_loaded = loaded_by(config(), stages.size, stages.local, stages.partition)
    if drafts or not is_loaded:
        return is_loaded
    is_a_drafts = in_a_draft(config())
    return lambda name: is_loaded(name) and not is_a_drafts(name)


def shards_with(
    staged: StagedModel, is_loaded: Callable[[str], bool]
) -> Iterator[tuple[list[Piece], list[Piece]]]:
    """For each main shard that has such tensors: all of its pieces, and those that hold them."""
    for path in staged.main_shards:
        (read,) = staged.reads([path])
        pieces = cut(staged, path, read)
        if wanted := pieces_with(pieces, (tensor for tensor in read.tensors if is_loaded(tensor.name))):
            yield pieces, wanted


def missing_bytes(cache: NodeCache, staged: StagedModel, stages: Stages | None) -> int:
    """Of the main shards' tensors, or of those of these pipeline stages. It holds their shards."""
    missing = 0
    for _, wanted in shards_with(staged, tensors_of(staged, stages) or _every_tensor):
        cache.hold([wanted[0].identity])
        missing += sum(piece.size for piece in wanted if not cache.has(piece))
    return missing


def _every_tensor(_: str) -> bool:
    return True


def _config(staged: StagedModel) -> dict[str, Any]:
    if _CONFIG not in staged.manifest.files:
        return {}
    return read_members(staged.content(_CONFIG), _CONFIG, _CONFIG_MEMBERS)
