"""From a span's bytes to torch tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from runai_model_streamer.safetensors_streamer.safetensors_pytorch import safetensors_to_torch_dtype

from modelstage.errors import ModelstageError, Reason
from modelstage.model.headers import Tensor
from modelstage_vllm.streaming.spans import Span

_PACKED = "F4"  # torch holds these in pairs along the last axis.
_DEVICE_ALIGNMENT = 256  # What kernels may expect of a tensor that a model keeps.


def check_layouts(tensors: list[Tensor]) -> None:
    for name, dtype, shape, _, _ in tensors:
        if dtype not in safetensors_to_torch_dtype or (dtype == _PACKED and shape and shape[-1] % 2):
            raise ModelstageError(
                Reason.WRONG_KIND,
                f"torch {torch.__version__} cannot hold {name!r}: {dtype}, {list(shape)}.",
                "Use a checkpoint in a dtype that this vLLM supports.",
            )


def tensors_in(span: Span, data: Any) -> Iterator[tuple[str, Any]]:
    """Views of the bytes, wherever they are aligned. This runs for each tensor, so it does little."""
    parts = data.split_with_sizes([tensor.size for tensor in span.tensors])
    address, position, least = data.data_ptr(), data.storage_offset(), 1 if data.is_cpu else _DEVICE_ALIGNMENT
    for (name, kind, shape, offset, size), part in zip(span.tensors, parts, strict=True):
        dtype, at = safetensors_to_torch_dtype[kind], offset - span.offset
        if kind == _PACKED and shape:
            shape = (*shape[:-1], shape[-1] // 2)
        if not size:
            yield name, torch.empty(shape, dtype=dtype, device=data.device)
            continue
        if (address + at) % max(least, dtype.itemsize) or (position + at) % dtype.itemsize:
            part = part.clone()  # Files need not align their tensors.
        yield name, part.view(dtype).view(shape)
