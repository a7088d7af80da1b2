"""From a header's entry and its bytes to a torch tensor."""

from typing import Any

import torch
from runai_model_streamer.safetensors_streamer.safetensors_pytorch import safetensors_to_torch_dtype

from modelstage.errors import ModelstageError, Reason
from modelstage.model.headers import Tensor


def torch_layout(tensor: Tensor) -> tuple[Any, tuple[int, ...]]:
    dtype, shape = safetensors_to_torch_dtype.get(tensor.dtype), tensor.shape
    if tensor.dtype == "F4" and shape:  # torch packs these in pairs along the last axis.
        dtype, shape = None if shape[-1] % 2 else dtype, (*shape[:-1], shape[-1] // 2)
    if dtype is None:
        raise ModelstageError(
            Reason.WRONG_KIND,
            f"torch {torch.__version__} cannot hold {tensor.name!r}: {tensor.dtype}, {list(tensor.shape)}.",
            "Use a checkpoint in a dtype that this vLLM supports.",
        )
    return dtype, shape


def as_tensor(data: Any, tensor: Tensor) -> Any:
    dtype, shape = torch_layout(tensor)
    if not tensor.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if data.data_ptr() % dtype.itemsize or data.storage_offset() % dtype.itemsize:
        data = data.clone()  # Files need not align their tensors.
    return data.view(dtype).view(shape)
