"""The one judgement of an adapter on disk, for --adapters, --lora-modules and Python."""

import importlib.util
import mmap
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError
from modelstage.model.adapter_fit import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DEFAULT_MAX_RANK,
    EMBEDDING_SWITCH,
    BaseModel,
    check_effect,
    check_fit,
    check_not_empty,
    declared_rank,
    incompatible,
    parse_config,
)
from modelstage.model.headers import Tensor, header_length, parse_header
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.system.sizes import KIB

_CONFIG = "config.json"
_PICKLES = ("adapter_model.bin", "adapter_model.pt")
_UNPICKLE = """
import sys, torch, safetensors.torch
saved = torch.load(sys.argv[1], "cpu", weights_only=True)
sys.stdout.buffer.write(safetensors.torch.save({key: saved[key].contiguous().clone() for key in saved}))
"""
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def base_model(staged: StagedModel, arguments: Mapping[str, Any]) -> BaseModel:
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
    try:
        config, data = parse_config((folder / ADAPTER_CONFIG).read_bytes()), _weights(folder)
        header = data[: header_length(data[:KIB], len(data), ADAPTER_WEIGHTS)]
        check_not_empty(tensors := parse_header(header, len(data), ADAPTER_WEIGHTS), ADAPTER_WEIGHTS)
        lengths = {tensor.name: _longest_row(tensor, data) for tensor in tensors if config and tensor.shape}
    except ModelstageError as error:
        raise error.replace(f"In the adapter {name!r}: {error.problem}") from None
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        remedy = f"Save it as {ADAPTER_WEIGHTS}."
        raise incompatible(name, f"Its files cannot be read: {why}.", remedy) from None
    check_fit(name, config, tensors, base, max_rank)
    check_effect(name, config, lengths, base)
    if max_rank is None and (rank := declared_rank(config)) > DEFAULT_MAX_RANK:
        message = f"The adapter {name!r} has the rank {rank}, so vLLM needs a max_lora_rank."
        log.warning("adapter_rank_high", message=message)


def _weights(folder: Path) -> bytes | mmap.mmap:
    """As safetensors, from the file that vLLM would take. Only another process may import torch."""
    path = next(filter(Path.exists, (folder / name for name in (ADAPTER_WEIGHTS, *_PICKLES))), None)
    if path and path.name in _PICKLES:
        result = subprocess.run([sys.executable, "-P", "-c", _UNPICKLE, path], capture_output=True)
        if result.returncode:
            raise ValueError(f"torch finds no dict of tensors in {path.name}")
        return result.stdout
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _longest_row(tensor: Tensor, data: bytes | mmap.mmap) -> float:
    """Its length is the factor by which the matrix enlarges a typical input. NaN if any weight is."""
    import numpy  # Late, since a start without adapters has no need of it.

    if tensor.dtype not in _FLOATS:
        raise ValueError(f"vLLM cannot run a quantized adapter, and it has weights in {tensor.dtype}")
    rows: Any = numpy.ndarray(tensor.shape, _FLOATS[tensor.dtype], data, tensor.offset)
    if tensor.dtype == "BF16":  # The upper half of a float32.
        rows = numpy.left_shift(rows, 16, dtype=numpy.uint32).view(numpy.float32)
    rows = rows.T if tensor.name.endswith("lora_embedding_A") else rows  # A token selects one column.
    return float(numpy.einsum("...i,...i->...", rows, rows, dtype=numpy.float64).max() ** 0.5)
