"""The checkpoints that vLLM's model classes are tried on, and the parts that each must not lack."""

import dataclasses
import re

from testbed.architectures import rewritten, saved
from testbed.engine import on_gpu

DENSE = ("1.self_attn.k_proj", "1.mlp.up_proj", "0.self_attn.o_proj", "1.input_layernorm")
EXPERTS = (r"1\.\w+\.experts\.2\.", r"1\.\w+\.experts\.3\.(up_proj|w3)", r"experts\.\d\.(down_proj|w2)")
SCALE = r"1.self_attn.o_proj.\w*scale"
EVERY_SCALE = r"\.(weight_scale|weight_scale_inv|scales)$"
# Beside those, what else a format must not lack in all of its layers.
EVERY_OTHER = {
    "awq": (r"\.qzeros",),
    "fp8-static": (r"\.input_scale",),
    "modelopt-fp8": (r"\.input_scale",),
    "modelopt-nvfp4": (r"\.weight_scale_2",),
    "mxfp4": (),
}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    architecture: str
    parts: tuple[str, ...]
    """Each is a pattern of tensor names."""
    format: str | None = None
    has_stages: bool = True

    @property
    def classes(self):
        return [self.architecture]

    def build(self, folder):
        from testbed.quantized import quantized

        source = saved(self.architecture)
        return quantized(source, folder, self.format) if self.format else source

    def arguments(self, path):
        # vLLM's first choice for these imports a library that needs a real driver.
        return {"model": str(path)} | ({"linear_backend": "marlin"} if "fp4" in (self.format or "") else {})


class DraftInside(Checkpoint):
    """DeepSeek's layer for multi-token prediction, which follows the model's own."""

    classes = ("DeepseekV3ForCausalLM", "DeepSeekMTPModel")

    def build(self, folder):
        def edit(tensors):
            added = {
                name.removeprefix("model.layers.1."): t for name, t in tensors.items() if "rs.1." in name
            }
            added |= dict.fromkeys(("enorm.weight", "hnorm.weight"), tensors["model.norm.weight"])
            added["shared_head.norm.weight"] = tensors["model.norm.weight"]
            added["shared_head.head.weight"] = added["embed_tokens.weight"] = tensors["lm_head.weight"]
            added["eh_proj.weight"] = tensors["model.layers.0.mlp.down_proj.weight"]
            return tensors | {f"model.layers.2.{name}": t.clone() for name, t in added.items()}

        return rewritten(saved(self.architecture), folder, edit, num_nextn_predict_layers=1)

    def arguments(self, path):
        return {"model": str(path), "speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


class Eagle3(Checkpoint):
    """A draft of its own, with no embedding: it borrows its target's."""

    classes = ("LlamaForCausalLM", "Eagle3LlamaForCausalLM")

    def build(self, folder):
        def edit(tensors):
            kept = {re.sub(r"^model\.(layers\.0)?", _midlayer, name): t for name, t in tensors.items()}
            kept = {name: t for name, t in kept.items() if not name.startswith(("layers.", "embed_tokens"))}
            kept |= {name: t.repeat(1, 2) for name, t in kept.items() if re.search(r"\.[qkv]_proj", name)}
            kept["midlayer.hidden_norm.weight"] = kept["norm.weight"].clone()
            return kept | {"fc.weight": kept["midlayer.self_attn.o_proj.weight"].repeat(1, 3)}

        return rewritten(saved(self.architecture), folder, edit, num_hidden_layers=1, draft_vocab_size=512)

    def arguments(self, path):
        draft = {"method": "eagle3", "model": str(path), "num_speculative_tokens": 1}
        return {"model": str(saved(self.architecture)), "speculative_config": draft}


def _midlayer(match):
    return "midlayer" if match[1] else ""


CHECKPOINTS = {
    "llama": Checkpoint("LlamaForCausalLM", (*DENSE, "lm_head")),
    "qwen3": Checkpoint("Qwen3ForCausalLM", (*DENSE, "embed_tokens")),
    "gemma3": Checkpoint("Gemma3ForCausalLM", DENSE),
    "mixtral": Checkpoint("MixtralForCausalLM", EXPERTS),
    "qwen3-moe": Checkpoint("Qwen3MoeForCausalLM", (*EXPERTS, "1.mlp.gate.")),
    "gpt-oss": Checkpoint("GptOssForCausalLM", ("1.mlp.experts.down_proj$", "1.self_attn.k_proj.weight")),
    "deepseek-v3": Checkpoint(
        "DeepseekV3ForCausalLM", (*EXPERTS, "1.self_attn.q_a_proj", "shared_experts.up")
    ),
    "whisper": Checkpoint("WhisperForConditionalGeneration", ("1.encoder_attn.v_proj",), has_stages=False),
    "bert": Checkpoint("BertModel", ("1.attention.self.key", "word_embeddings"), has_stages=False),
    # This class reports no names.
    "modernbert": Checkpoint("ModernBertForSequenceClassification", ("tok_embeddings",), has_stages=False),
    "mtp": DraftInside("DeepseekV3ForCausalLM", (r"rs\.2\.mlp\.experts\.2\.", "enorm"), has_stages=False),
    "eagle3": Eagle3("LlamaForCausalLM", ("k_proj", "o_proj"), has_stages=False),
}
for name in ("gptq", "awq", "w8a8", "w4a16", "fp8"):
    # vLLM builds GPTQ's layers from the headers, and itself refuses a fused one that lacks a part.
    parts = (*DENSE[2:], SCALE) if name == "gptq" else (*DENSE, SCALE)
    parts += (EVERY_SCALE, *EVERY_OTHER.get(name, ()))
    # Which of the others the CPU build can construct depends on the processor.
    if on_gpu() or name != "fp8":
        CHECKPOINTS[f"qwen3-{name}"] = Checkpoint("Qwen3ForCausalLM", parts, name)
    if on_gpu():
        parts = (*EXPERTS, r"1.mlp.experts.0.down_proj.\w*scale", rf"experts.*{EVERY_SCALE}")
        CHECKPOINTS[f"qwen3-moe-{name}"] = Checkpoint("Qwen3MoeForCausalLM", parts, name)
if on_gpu():
    for name in ("fp8-static", "modelopt-fp8", "modelopt-nvfp4", "mxfp4"):
        CHECKPOINTS[f"qwen3-{name}"] = Checkpoint(
            "Qwen3ForCausalLM", (EVERY_SCALE, *EVERY_OTHER[name]), name, has_stages=False
        )
    # The CPU environment lacks torchvision.
    CHECKPOINTS["qwen3-vl"] = Checkpoint("Qwen3VLForConditionalGeneration", (*DENSE, "blocks.1.attn.qkv.w"))
    CHECKPOINTS["deepseek-v3-fp8"] = Checkpoint("DeepseekV3ForCausalLM", (*EXPERTS, SCALE), "fp8")
