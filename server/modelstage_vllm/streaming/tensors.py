"""From a span's bytes to torch tensors."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from runai_model_streamer.safetensors_streamer.safetensors_pytorch import safetensors_to_torch_dtype

from modelstage.errors import ModelstageError, Reason
from modelstage.model.headers import Tensor
from modelstage.system.sizes import MIB
from modelstage_vllm.streaming.spans import Span

_PACKED = "F4"  # torch holds these in pairs along the last axis.
_DEVICE_ALIGNMENT = 256  # What kernels may expect of a tensor that a model keeps.
# The most of the stream's bytes to copy, in any tensors and in small ones. More would slow a fast link.
_COPIED_SHARE, _SMALL_SHARE, _SMALL = 1 / 32, 1 / 4, MIB


def check_layouts(tensors: list[Tensor]) -> None:
    for name, dtype, shape, _, _ in tensors:
        if dtype not in safetensors_to_torch_dtype or (dtype == _PACKED and shape and shape[-1] % 2):
            raise ModelstageError(
                Reason.WRONG_KIND,
                f"torch {torch.__version__} cannot hold {name!r}: {dtype}, {list(shape)}.",
                "Use a checkpoint in a dtype that this vLLM supports.",
            )


def copy_limit(spans: list[Span]) -> int:
    """Tensors below this size get memory of their own.

    A view keeps a whole slot of the ring alive. Models hold on to small tensors, such as norms and scales,
    and those are cheap to copy.
    """
    sizes = sorted(tensor.size for span in spans for tensor in span.tensors if tensor.dtype) or [0]
    totals = list(itertools.accumulate(sizes))

    def first_past(share: float) -> int:
        return sizes[bisect.bisect(totals, totals[-1] * share, hi=len(sizes) - 1)]

    return max(first_past(_COPIED_SHARE), min(_SMALL, first_past(_SMALL_SHARE)))


def tensors_in(span: Span, data: Any, copy_below: int = 0) -> Iterator[tuple[str, Any]]:
    """Views of the bytes, but for small and unaligned tensors. This runs for each, so it does little."""
    parts = data.split_with_sizes([tensor.size for tensor in span.tensors])
    address, position, least = data.data_ptr(), data.storage_offset(), 1 if data.is_cpu else _DEVICE_ALIGNMENT
    for (name, kind, shape, offset, size), part in zip(span.tensors, parts, strict=True):
        if not kind:  # A filler.
            continue
        dtype, at = safetensors_to_torch_dtype[kind], offset - span.offset
        if kind == _PACKED and shape:
            shape = (*shape[:-1], shape[-1] // 2)
        if not size:
            yield name, torch.empty(shape, dtype=dtype, device=data.device)
            continue
        # Files need not align their tensors.
        if (
            size < copy_below
            or (address + at) % max(least, dtype.itemsize)
            or (position + at) % dtype.itemsize
        ):
            part = part.clone()
        yield name, part.view(dtype).view(shape)
