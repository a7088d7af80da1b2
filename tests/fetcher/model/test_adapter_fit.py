"""An adapter is refused for what is certain, and for nothing else. tests/contract has real architectures."""

import pytest

from modelstage import ModelstageError, Reason
from modelstage.model.adapter_fit import BaseModel, check_fit
from modelstage.model.headers import Tensor

CONFIG = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
LLAMA = {
    "model.embed_tokens.weight": (1000, 64),
    "model.norm.weight": (64,),
    f"{Q}.weight": (64, 64),
    f"{UP}.weight": (256, 64),
}
GPTQ = {"model.norm.weight": (64,), f"{Q}.qweight": ("I32", 8, 64), f"{UP}.qweight": ("I32", 8, 288)}
TOWER = {"vision.blocks.0.fc1.weight": (96, 48)}


def tensors(shapes):
    typed = {name: shape if isinstance(shape[0], str) else ("BF16", *shape) for name, shape in shapes.items()}
    return [Tensor(name, dtype, tuple(shape), 0, 0) for name, (dtype, *shape) in typed.items()]


def pair(module, outputs, inputs, rank=8, matrices="lora_{}.weight"):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {f"base_model.model.{module}.{matrices.format(letter)}": shape for letter, shape in shapes.items()}


def embedding(tokens, width):
    return pair("model.embed_tokens", width, tokens, matrices="lora_embedding_{}")


def refusal(adapter, base=LLAMA, *, config=CONFIG, model_config=None, whole=True, max_rank=16):
    try:
        check_fit(
            "sql",
            config,
            tensors(adapter),
            BaseModel(tensors(base), model_config or {}, whole=whole),
            max_rank,
        )
    except ModelstageError as error:
        assert (error.reason, error.reason.exit_code) == (Reason.ADAPTER_INCOMPATIBLE, 4)  # noqa: PT017
        assert error.problem.startswith("The adapter 'sql' ")  # noqa: PT017
        return error.message
    return None


@pytest.mark.parametrize(
    ("adapter", "base", "said"),
    [
        (pair(Q, 128, 128), LLAMA, "takes 128 inputs to 128 outputs, but the model's takes 64 to 64"),
        (pair(Q, 32, 64), LLAMA, "takes 64 inputs to 32 outputs"),
        (pair(UP, 64, 256), LLAMA, "the model's takes 64 to 256"),
        (pair("model.language_model.layers.0.self_attn.q_proj", 32, 32), LLAMA | TOWER, "takes 32 inputs"),
        (pair(Q, 32, 32), {f"{Q}.weight": ("F8_E4M3", 64, 64)}, "takes 32 inputs"),
        (pair(Q, 128, 128), GPTQ, "no tensor of the model has either size"),
        (pair("model.layers.2.self_attn.q_proj", 64, 64), LLAMA, "only 2 layers"),
        (pair("model.layers.2.self_attn.q_proj", 64, 64), GPTQ, "only 2 layers"),
        (pair("transformer.h.0.attn.c_attn", 192, 64), LLAMA, "the model has no c_attn"),
        (pair("model.decoder.layers.0.self_attn.q_proj", 48, 48), LLAMA, "has any of its sizes"),
        (pair("lm_head", 1000, 32), LLAMA, "takes 32 inputs"),
        (pair("lm_head", 1002, 64), LLAMA, "to 1002 outputs"),
        (pair("lm_head", 2000, 64), LLAMA, "to 2000 outputs"),
        (embedding(1002, 64), LLAMA, "1002 tokens"),
        (pair(Q, 64, 64, rank=17), LLAMA, "Raise --max-lora-rank to 32"),
        (pair(Q, 64, 64, rank=1024), LLAMA, "Merge it"),
        (pair(Q, 32, 32, rank=17), LLAMA, "takes 32 inputs"),
        (pair(Q, 64, 64) | {f"base_model.model.{Q}.lora_A.weight": (4, 64)}, LLAMA, "the ranks 4 and 8"),
        ({f"{Q}.lora_A.weight": (8, 64)}, LLAMA, "only the matrix A"),
        (
            pair(Q, 64, 64) | {"base_model.model.lm_head.weight": (1000, 64)},
            LLAMA,
            "lm_head.weight, which is no",
        ),
    ],
)
def test_what_cannot_fit_is_refused_with_the_module_at_fault(adapter, base, said):
    assert said in refusal(adapter, base)


GOOD = {
    "some of the layers": (pair(Q, 64, 64), LLAMA),
    "no prefix": ({f"{Q}.lora_A.weight": (8, 64), f"{Q}.lora_B.weight": (64, 8)}, LLAMA),
    "a tied head": (pair("lm_head", 1000, 64), LLAMA),
    "a head without the padding": (pair("lm_head", 990, 64), LLAMA),
    "saved embeddings": (
        embedding(1000, 64) | {"base_model.model.model.embed_tokens.base_layer.weight": (1000, 64)},
        LLAMA,
    ),
    "a classifier": (pair(Q, 64, 64) | {"base_model.model.score.weight": (2, 64)}, LLAMA),
    "packed and padded": (pair(Q, 64, 64) | pair(UP, 256, 64), GPTQ),
    "packed in bytes": (pair(Q, 64, 64), LLAMA | {f"{Q}.weight": ("U8", 64, 32)}),
    "bitsandbytes": (pair(Q, 64, 64), LLAMA | {f"{Q}.weight": ("BF16", 1024, 1)}),
    "a fused base": (pair(Q, 64, 64), {"model.layers.0.self_attn.qkv_proj.weight": (192, 64)}),
    "transposed": (
        pair("transformer.h.0.attn.c_attn", 192, 64),
        {"transformer.h.0.attn.c_attn.weight": (64, 192)},
    ),
    "stacked experts": (
        pair("model.layers.0.mlp.experts", 64, 256, 64)
        | pair("model.layers.0.mlp.experts.base_layer", 512, 64, 64),
        LLAMA,
    ),
    "experts that the base stacks": (pair("model.layers.0.mlp.experts.3.up_proj", 32, 64), LLAMA),
    "a tower under another name": (pair("model.visual.layers.5.q_proj", 48, 48), LLAMA | TOWER),
    "a name that vLLM may map": (pair("model.layers.0.self_attn.fused_qkv_a_proj", 80, 64), LLAMA | TOWER),
    "Mistral's format": (pair(Q, 64, 64), {"layers.0.attention.wq.weight": (64, 64)}),
    "a draft that vLLM skips": (pair(Q, 64, 64) | pair("mtp.layers.0.eh_proj", 64, 128), LLAMA),
}


@pytest.mark.parametrize("case", GOOD)
def test_a_good_adapter_passes(case):
    assert refusal(*GOOD[case]) is None


def test_the_slices_of_a_presharded_model_prove_only_its_width_and_depth():
    sliced = LLAMA | {f"{Q}.weight": (32, 64)}
    assert refusal(pair(Q, 64, 64), sliced)
    assert refusal(pair(Q, 64, 64), sliced, whole=False) is None
    assert refusal(pair(Q, 128, 128), sliced, whole=False)


def test_the_config_may_give_layers_and_tokens_that_are_not_stored():
    third = pair("model.layers.2.self_attn.q_proj", 64, 64)
    assert refusal(third, model_config={"text_config": {"num_hidden_layers": 3}}) is None
    assert refusal(third, model_config={"num_nextn_predict_layers": 1}) is None
    assert refusal(embedding(990, 64), model_config={"vocab_size": 990}) is None


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (CONFIG | {"use_dora": True}, "DoRA"),
        (CONFIG | {"modules_to_save": ["score", "lm_head"]}, "replaces lm_head,"),
        (CONFIG | {"rank_pattern": {"q_proj": 64}}, "Its rank is 64, and --max-lora-rank is 16"),
        (CONFIG | {"r": "8"}, "no positive number"),
        ({"peft_type": "IA3", "target_modules": []}, "of the type IA3"),
    ],
)
def test_what_vllm_refuses_in_the_config_is_named(config, said):
    assert said in refusal(pair(Q, 64, 64), config=config)


def test_a_name_in_an_adapter_cannot_flood_or_break_the_message():
    said = refusal({"\x1b[2J\n" + "x" * 10_000: (1,)})
    assert said.isprintable()
    assert len(said) < 600
