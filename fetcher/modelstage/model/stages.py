"""Which tensors some pipeline stages load, as far as the config tells before vLLM has built the model."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

# Towers number their layers too, so only the names that language models are known to have count.
_ROOT = r"(?:(?:model|language_model|llm|transformer|backbone)\.)*"
_LAYER = re.compile(_ROOT + r"layers\.([0-9]{1,9})\.")
EMBEDDING = re.compile(_ROOT + r"embed_tokens\.")
_NORM = re.compile(_ROOT + r"norm\.")
HEAD = re.compile(_ROOT + r"lm_head\.")
MTP = re.compile(r"(^|\.)mtp[._]")
DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")
TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


def loaded_by(
    config: Mapping[str, Any], size: int, stages: Collection[int], partition: str | None
) -> Callable[[str], bool] | None:
    """Whether one of `stages` surely loads the tensor of a name. None if their layers cannot be known.

    `size` counts all the stages, and `partition` is the value of VLLM_PP_LAYER_PARTITION.
    """
    text = text_config(config)
    layers = text.get("num_hidden_layers")
    if type(layers) is not int or not (ranges := layers_of_stages(layers, size, partition)):
        return None
    ours = [numbers for stage, numbers in enumerate(ranges) if stage in stages]
    others = [EMBEDDING] if 0 in stages else []
    if size - 1 in stages:
        # A tied head is filled from the embedding, and a copy of it in the checkpoint may be dropped.
        tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
        others += [_NORM, EMBEDDING if tied else HEAD]

    def loaded(name: str) -> bool:
        if (layer := layer_of(name)) is not None:
            return any(layer in numbers for numbers in ours)
        return any(pattern.match(name) for pattern in others)

    return loaded


def in_a_draft(config: Mapping[str, Any]) -> Callable[[str], bool]:
    """Whether a name looks like that of a tensor for multi-token prediction."""
    text = text_config(config)
    appended = appended_layers(text.get("num_hidden_layers"), text.get("num_nextn_predict_layers"))
    return lambda name: (
        bool(MTP.search(name)) or ((layer := layer_of(name)) is not None and layer in appended)
    )


def appended_layers(first: object, count: object) -> range:
    """Those of a draft whose layers are numbered on from the model's."""
    return range(first, first + count) if isinstance(first, int) and isinstance(count, int) else range(0)


def layer_of(name: str) -> int | None:
    """The number of the language model's layer that a tensor belongs to."""
    return int(match[1]) if (match := _LAYER.match(name)) else None


def layers_of_stages(layers: int, size: int, partition: str | None) -> list[range] | None:
    """As vLLM divides them. None where it refuses to."""
    if not 1 <= size <= layers:
        return None
    if partition is None or size == 1:
        each, spare = divmod(layers, size)
        # The spare layers go to the stages just before the last, which has the head.
        counts = [each + (size - 1 - spare <= stage < size - 1) for stage in range(size)]
    else:
        try:
            counts = [int(count) for count in partition.split(",")]
        except ValueError:
            return None
    if len(counts) != size or sum(counts) != layers or min(counts) < 0:
        return None
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return next((config[key] for key in TEXT_CONFIGS if isinstance(config.get(key), dict)), config)
