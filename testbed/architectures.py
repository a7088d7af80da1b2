"""Popular architectures at a toy size, with seeded random weights, as transformers saves them.

Each function returns a complete local directory with one safetensors file and no index: do not edit it.
"""

import hashlib
import importlib.metadata
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from testbed import models
from testbed.checkpoints import to_json

WEIGHTS = "model.safetensors"
Tensors = dict[str, Any]

_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "vocab_size": 512,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "depth": 2, "num_heads": 2, "out_hidden_size": 128}
_AUDIO = {"d_model": 128, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 4096}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
_WHISPER = {"layers": 2, "attention_heads": 2, "ffn_dim": 256}

# By the name of the class in transformers.
CONFIGS: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT | {"tie_word_embeddings": True},
    "Gemma3ForCausalLM": _TEXT | {"tie_word_embeddings": True},
    "MixtralForCausalLM": _TEXT | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": _TEXT | _EXPERTS | {"num_experts": 4},
    "GptOssForCausalLM": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": _TEXT
    | _EXPERTS
    | _LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "Glm4MoeForCausalLM": _TEXT | _EXPERTS | {"n_routed_experts": 4},
    "Glm4MoeLiteForCausalLM": _TEXT
    | _EXPERTS
    | _LATENT
    | {"n_routed_experts": 4, "v_head_dim": 128, "first_k_dense_replace": 1},
    "Ernie4_5_MoeForCausalLM": _TEXT | {"moe_intermediate_size": 256, "moe_num_experts": 4, "moe_k": 2},
    # vLLM cannot build its linear attention without a device.
    "Qwen3NextForCausalLM": _TEXT | _EXPERTS | {"num_experts": 4, "layer_types": ["full_attention"] * 2},
    "Qwen3VLForConditionalGeneration": {
        "text_config": _TEXT | {"rope_parameters": _ROPE},
        "vision_config": _TOWER | {"deepstack_visual_indexes": [0]},
    },
    "Qwen2AudioForConditionalGeneration": {
        "text_config": _TEXT,
        "audio_config": _AUDIO,
        "audio_token_index": 3,
    },
    "WhisperForConditionalGeneration": {"d_model": 128}
    | {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in _WHISPER.items()},
    "BertModel": _TEXT,
    "ModernBertForSequenceClassification": _TEXT,
}


def saved(architecture: str, **settings: Any) -> Path:
    """In bfloat16. For an engine to run it, give it `vocab_size=models.SMOLLM2_VOCABULARY`."""
    settings = CONFIGS[architecture] | settings

    def build(directory: Path) -> None:
        import torch
        import transformers

        kind = getattr(transformers, architecture)
        model = kind(kind.config_class(**json.loads(json.dumps(settings)))).bfloat16()
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            # At these scales every tensor bears on the output, and no two are alike.
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(noise * 0.1 + 1 if parameter.ndim == 1 else noise * 0.1)
        model.save_pretrained(directory)
        for path in models.llama().glob("*token*.json"):
            shutil.copy(path, directory)

    recipe = repr((settings, importlib.metadata.version("transformers"))).encode()
    return models.cached(f"{architecture}-{hashlib.sha256(recipe).hexdigest()[:8]}", build)


def rewritten(source: Path, target: Path, edit: Callable[[Tensors], Tensors], **config: Any) -> Path:
    """A copy of one of these, with other tensors and settings."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, target)
    save_file(edit(load_file(source / WEIGHTS)), target / WEIGHTS, metadata={"format": "pt"})
    (target / "config.json").write_bytes(to_json(json.loads((source / "config.json").read_text()) | config))
    return target
