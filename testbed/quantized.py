"""Quantizes a model of testbed.architectures by rounding, and lays it out as each format's own tools do."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from testbed.architectures import Tensors, rewritten

_GROUP = 128
_PROJECTION = re.compile(r"layers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight$")


def _rounded(weight: Any, columns: int, top: float) -> tuple[Any, Any]:
    """The weight divided by one scale for each run of `columns`, and those scales."""
    groups = weight.float().unflatten(1, (-1, columns))
    scales = groups.abs().amax(2) / top
    return (groups / scales[..., None]).flatten(1), scales


def _nibbles(values: Any, order: tuple[int, ...] = tuple(range(8))) -> Any:
    """Eight numbers from 0 to 15 in each int32 of a row."""
    eights = values.round().int().unflatten(1, (-1, 8))[..., order]
    return (eights << torch.arange(0, 32, 4)).sum(2).int()


def _gptq(weight: Any) -> Tensors:
    values, scales = _rounded(weight, _GROUP, 7)
    return {
        "qweight": _nibbles(values + 8).T,
        "qzeros": _nibbles(torch.full_like(scales.T, 7)),  # The format stores each zero point less one.
        "scales": scales.T.bfloat16(),
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // _GROUP,
    }


def _awq(weight: Any) -> Tensors:
    values, scales = _rounded(weight, _GROUP, 7)
    return {
        "qweight": _nibbles(values.T + 8, (0, 2, 4, 6, 1, 3, 5, 7)),
        "qzeros": _nibbles(torch.full_like(scales.T, 8)),
        "scales": scales.T.bfloat16(),
    }


def _w8a8(weight: Any) -> Tensors:
    values, scales = _rounded(weight, weight.shape[1], 127)
    return {"weight": values.round().char(), "weight_scale": scales}


def _w4a16(weight: Any) -> Tensors:
    values, scales = _rounded(weight, _GROUP, 7)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": _nibbles(values + 8), "weight_scale": scales.bfloat16(), "weight_shape": shape}


def _fp8(weight: Any) -> Tensors:
    scale = weight.float().abs().max() / 448
    scales = scale.repeat(*(-(-size // _GROUP) for size in weight.shape))
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _fp8_static(weight: Any) -> Tensors:
    scale = weight.float().abs().max() / 448
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}


def _four_bit_floats(weight: Any, columns: int) -> tuple[Any, Any]:
    """The signs alone, two in a byte, and one scale for each run of `columns`."""
    codes = 2 + 8 * (weight < 0).byte()
    return codes[:, ::2] | codes[:, 1::2] << 4, _rounded(weight, columns, 1)[1]


def _nvfp4(weight: Any) -> Tensors:
    values, scales = _four_bit_floats(weight, 16)
    ones = {name: torch.tensor(1.0) for name in ("weight_scale_2", "input_scale")}
    return {"weight": values, "weight_scale": scales.to(torch.float8_e4m3fn), **ones}


def _mxfp4(weight: Any) -> Tensors:
    values, scales = _four_bit_floats(weight, 32)
    return {"weight_packed": values, "weight_scale": (scales.log2() + 127).byte()}


def _compressed(layout: str, **schemes: dict[str, Any]) -> dict[str, Any]:
    group = {name: {"type": "int", "symmetric": True} | scheme for name, scheme in schemes.items()}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "ignore": ["lm_head", "re:.*gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
    }


_ROUTERS = [f"model.layers.{number}.mlp.gate" for number in range(2)]
_FOUR_BITS = {"bits": 4, "group_size": _GROUP}
FORMATS: dict[str, tuple[Callable[[Any], Tensors], dict[str, Any]]] = {
    "gptq": (_gptq, _FOUR_BITS | {"quant_method": "gptq", "desc_act": False, "sym": True}),
    "awq": (_awq, _FOUR_BITS | {"quant_method": "awq", "zero_point": True, "version": "gemm"}),
    "w8a8": (
        _w8a8,
        _compressed(
            "int-quantized",
            weights={"num_bits": 8, "strategy": "channel"},
            input_activations={"num_bits": 8, "strategy": "token", "dynamic": True},
        ),
    ),
    "w4a16": (
        _w4a16,
        _compressed("pack-quantized", weights={"num_bits": 4, "strategy": "group", "group_size": _GROUP}),
    ),
    "fp8": (
        _fp8,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_GROUP] * 2}
        | {"ignored_layers": _ROUTERS},
    ),
}
# Only for the official wheel, where they are loaded and never run.
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
GPU_FORMATS: dict[str, tuple[Callable[[Any], Tensors], dict[str, Any]]] = {
    "fp8-static": (
        _fp8_static,
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": _ROUTERS},
    ),
    "modelopt-fp8": (_fp8_static, _MODELOPT | {"quant_algo": "FP8"}),
    "modelopt-nvfp4": (_nvfp4, _MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}),
    "mxfp4": (
        _mxfp4,
        _compressed(
            "mxfp4-pack-quantized",
            weights={"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
        ),
    ),
}


def quantized(source: Path, target: Path, name: str) -> Path:
    quantize, config = (FORMATS | GPU_FORMATS)[name]

    def edit(tensors: Tensors) -> Tensors:
        for weight in list(filter(_PROJECTION.search, tensors)):
            parts = quantize(tensors.pop(weight))
            tensors |= {weight.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
        return tensors

    return rewritten(source, target, edit, quantization_config=config)
