"""Small models and adapters that exercise one feature each, as {path: bytes}."""

import io
import json

import torch
from safetensors.torch import load, save

from testbed import models
from testbed.checkpoints import INDEX, read_files, shard_names, to_json


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * 0.2


def _tensors(files):
    return {name: t for path in shard_names(files) for name, t in load(files[path]).items()}


def _in_one_file(files, tensors):
    rest = {path: data for path, data in files.items() if path not in (INDEX, *shard_names(files))}
    return rest | {"model.safetensors": save(tensors)}


def llama_without(part, **config):
    """The tiny Llama in one file with no index, less the tensors whose name contains `part`."""
    files = read_files(models.llama())
    files["config.json"] = to_json(json.loads(files["config.json"]) | config)
    return _in_one_file(files, {name: t for name, t in _tensors(files).items() if part not in name})


def with_draft_inside():
    """The tiny Llama as a MiMo, whose checkpoint also holds a layer for multi-token prediction."""
    files, hidden = read_files(models.llama()), models.TINY.hidden
    config = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
    files["config.json"] = to_json(json.loads(files["config.json"]) | config)
    tensors = _tensors(files)
    projections = [
        name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]
    tensors |= {name.replace("weight", "bias"): _noise(hidden).bfloat16() for name in projections}
    first = {name: t.clone() for name, t in tensors.items() if ".layers.0." in name}
    tensors |= {name.replace(".layers.", ".mtp_layers."): t for name, t in first.items()}
    for name in ("token", "hidden", "final"):
        tensors[f"model.mtp_layers.0.{name}_layernorm.weight"] = torch.ones(hidden)
    tensors["model.mtp_layers.0.input_proj.weight"] = _noise(hidden, 2 * hidden)
    return _in_one_file(files, tensors)


def adapter():
    """A LoRA for the tiny Llama, strong enough to change what it says."""
    hidden, tensors = models.TINY.hidden, {}
    for layer in range(models.TINY.layers):
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        tensors |= {f"{name}.lora_A.weight": _noise(8, hidden), f"{name}.lora_B.weight": _noise(hidden, 8)}
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 32, "target_modules": ["o_proj"], "bias": "none"}
    return {"adapter_config.json": to_json(config), "adapter_model.safetensors": save(tensors)}


def bge_m3():
    """MiniLM's weights as a BgeM3EmbeddingModel, which takes two heads from `secondary_weights`."""
    files = {path: data for path, data in read_files(models.minilm_with_dense()).items() if "/" not in path}
    del files["modules.json"]
    config = json.loads(files["config.json"]) | {"architectures": ["BgeM3EmbeddingModel"]}
    config |= {"model_type": "xlm-roberta", "bos_token_id": 101, "eos_token_id": 102}
    files["config.json"] = to_json(config)
    for name, rows in (("sparse_linear.pt", 1), ("colbert_linear.pt", 384)):
        buffer = io.BytesIO()
        torch.save({"weight": _noise(rows, 384), "bias": _noise(rows)}, buffer)
        files[name] = buffer.getvalue()
    return _in_one_file(files, {name: t for name, t in _tensors(files).items() if "position_ids" not in name})
