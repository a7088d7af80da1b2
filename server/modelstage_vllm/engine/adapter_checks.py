"""The one judgement of an adapter on disk, for --adapters, --lora-modules and Python."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError
from modelstage.model.adapter_base import EMBEDDING_SWITCH, BaseModel
from modelstage.model.adapter_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DEFAULT_MAX_RANK,
    check_not_empty,
    declared_rank,
    parse_config,
)
from modelstage.model.adapter_fit import check_effect, check_fit, incompatible
from modelstage.staged import StagedModel
from modelstage.status.logs import log

_CONFIG = "config.json"


def base_model(staged: StagedModel, arguments: Mapping[str, Any] = {}) -> BaseModel:
    files = staged.manifest.files
    config = parse_config(staged.content(_CONFIG)) if _CONFIG in files else {}
    tensors = (tensor for read in staged.reads() for tensor in read.tensors)
    if "modules.json" in files:  # vLLM takes a sentence-transformers model for a pooling one.
        arguments = {**arguments, "runner": "pooling"}
    if not _vllm_skips_embeddings():
        arguments = {**arguments, EMBEDDING_SWITCH: True}
    return BaseModel(tensors, config, arguments, whole=staged.manifest.kind != "presharded")


def _vllm_skips_embeddings() -> bool:
    """By default, as 0.36 does and 0.32 does not. Its source tells, since an import takes seconds."""
    spec = importlib.util.find_spec("vllm")
    source = Path((spec and spec.origin) or os.devnull).parent / "config/lora.py"
    return source.is_file() and b"enable_embedding_modules" in source.read_bytes()


def check_adapters(
    paths: list[tuple[Any, Any]],
    staged: StagedModel | None,
    max_rank: int | None,
    arguments: Mapping[str, Any] = {},
) -> None:
    """`paths` has each name with what vLLM is given. One that is no folder, such as a Hub name, passes.

    `arguments` are the engine's. Without `max_rank`, the caller may yet give vLLM one, so a rank above
    vLLM's default is only logged.
    """
    folders = [(str(name), Path(os.path.expanduser(path))) for name, path in paths if isinstance(path, str)]
    if folders := [(name, folder) for name, folder in folders if os.path.isfile(folder / ADAPTER_CONFIG)]:
        base = base_model(staged, arguments) if staged else BaseModel([], {}, arguments)
        for name, folder in folders:
            check_adapter(name, folder, base, max_rank)


def check_adapter(name: str, folder: Path, base: BaseModel, max_rank: int | None) -> None:
    # Late, since a start without adapters has no need of numpy.
    from modelstage_vllm.engine.adapter_weights import read_weights, row_length

    try:
        config, weights = parse_config((folder / ADAPTER_CONFIG).read_bytes()), read_weights(folder)
        check_not_empty(list(weights), ADAPTER_WEIGHTS)
        lengths = {
            tensor.name: row_length(read(), 0 if tensor.name.endswith("lora_embedding_A") else -1)
            for tensor, read in weights.items()
            if config and tensor.shape
        }
    except ModelstageError as error:
        raise error.replace(f"In the adapter {name!r}: {error.problem}") from None
    except Exception as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise incompatible(
            name, f"Its files cannot be read: {why}.", f"Save it as {ADAPTER_WEIGHTS}."
        ) from None
    check_fit(name, config, weights, base, max_rank)
    check_effect(name, config, lengths, base)
    if max_rank is None and (rank := declared_rank(config)) > DEFAULT_MAX_RANK:
        message = f"The adapter {name!r} has the rank {rank}, so vLLM needs a max_lora_rank."
        log.warning("adapter_rank_high", message=message)
