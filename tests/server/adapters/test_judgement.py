"""An adapter applies whole or is refused by name. The judgement reads real files, against a staged model."""

import json

import numpy
import pytest
import safetensors.numpy

from modelstage import ModelstageError, Reason, stage
from modelstage.model.adapter_fit import EMBEDDING_SWITCH
from modelstage_vllm.engine.adapter_checks import check_adapters
from testbed import models
from testbed.checkpoints import write_files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WIDTH = models.TINY.hidden
HALF = {"dtype": "float16"}
TOWER = "model.vision_tower.layers.0.self_attn.q_proj"


def changed(change, files=None):
    """`change` takes the name and the values of a tensor, and gives both back."""
    files = files or models.lora()
    tensors = dict(change(*item) for item in safetensors.numpy.load(files[WEIGHTS]).items())
    return files | {WEIGHTS: safetensors.numpy.save(tensors)}


def times(factor, part, files=None):
    return changed(lambda name, values: (name, values * factor if part in name else values), files)


def renamed(old, new):
    return changed(lambda name, values: (name.replace(old, new, 1), values))


def with_tensor(name, values):
    return models.lora() | {
        WEIGHTS: safetensors.numpy.save(safetensors.numpy.load(models.lora()[WEIGHTS]) | {name: values})
    }


def mlp(**settings):
    wide = models.TINY.intermediate
    shapes = {"gate_proj": (wide, WIDTH), "up_proj": (wide, WIDTH), "down_proj": (WIDTH, wide)}
    return models.lora({f"model.layers.0.mlp.{name}": shape for name, shape in shapes.items()}, **settings)


def with_tower():
    return models.lora(dict.fromkeys([TOWER, "model.layers.0.self_attn.o_proj"], (WIDTH, WIDTH)))


def staged_model(folder, extra=None, **config):
    files = {path.name: path.read_bytes() for path in models.llama_weights(models.TINY).iterdir()}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | config).encode()
    if extra:
        files = {"config.json": files["config.json"], "model.safetensors": safetensors.numpy.save(extra)}
    return stage(write_files(files, folder / "model"), folder / "staged")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return staged_model(tmp_path_factory.mktemp("base"), architectures=["LlamaForCausalLM"])


@pytest.fixture
def refusal(base, tmp_path):
    def refusal(files, arguments=None, model=base):
        try:
            check_adapters([("sql", str(write_files(files, tmp_path / "sql")))], model, 16, arguments or {})
        except ModelstageError as error:
            assert (error.reason, "'sql'" in error.problem) == (Reason.ADAPTER_INCOMPATIBLE, True)  # noqa: PT017
            return error.message
        return None

    return refusal


REFUSED = {
    "NaN": (times(numpy.nan, "1.self_attn.o_proj.lora_B"), "layers.1.self_attn.o_proj.lora_B.weight, as"),
    "infinite": (times(numpy.inf, "lora_A"), "infinite"),
    "NaN in a classifier": (with_tensor("base_model.model.score.bias", numpy.full(2, numpy.nan)), "NaN"),
    "huge weights": (models.lora(scale=1e20), "overflows"),
    "huge only as a product": (models.lora(scale=1e10), "overflows"),
    "huge beside zero": (times(0, "lora_B", times(1e36, "lora_A")), "too large"),
    "a huge alpha": (models.lora(lora_alpha=1e30), "overflows"),
    "a huge negative alpha": (models.lora(lora_alpha=-1e30), "overflows"),
    "an alpha beyond any float": (models.lora(lora_alpha=10**400), "lora_alpha"),
    "an alpha of NaN": (models.lora(lora_alpha=float("nan")), "NaN"),
    "an alpha in quotes": (models.lora(lora_alpha="16"), "lora_alpha"),
    "a huge alpha for one module": (models.lora(alpha_pattern={"1.self_attn.o_proj": 1e30}), "layers.1"),
    "a broken pattern": (models.lora(alpha_pattern={"(": 1}), "alpha_pattern"),
    "huge only through an MLP": (mlp(lora_alpha=1e12), "overflows"),
    "alpha 0": (models.lora(lora_alpha=0), "changes nothing"),
    "alpha 0 by a pattern": (models.lora(alpha_pattern={"o_proj": 0}), "changes nothing"),
    "untrained": (times(0, "lora_B"), "changes nothing"),
    "torch.compile": (renamed("model.model.", "model._orig_mod.model."), "_orig_mod"),
    "torch.compile around it": (renamed("base_model.", "_orig_mod.base_model."), "no layer"),
    "torch.compile of one layer": (renamed("layers.1.", "layers.1._orig_mod."), "no layer"),
    "FSDP": (renamed("self_attn", "_fsdp_wrapped_module.self_attn"), "no layer"),
    "DDP": (renamed("base_model.", "module.base_model."), "no layer"),
    "one model too many": (renamed("model.layers", "model.model.layers"), "no layer"),
    "one model too few": (renamed("model.model.layers", "model.layers"), "no layer"),
    "another name for a block": (renamed("1.self_attn", "1.attn"), "layers.1.attn"),
    "PEFT's name for the adapter": (renamed(".weight", ".default.weight"), "no LoRA matrix"),
    "MLX": (renamed("lora_A.weight", "lora_a"), "no LoRA matrix"),
    "torchtune": (renamed("lora_A", "lora_a"), "no LoRA matrix"),
    "a trained bias": (
        with_tensor("model.layers.0.self_attn.o_proj.base_layer.bias", numpy.ones(WIDTH)),
        "bias",
    ),
    "quantized": (changed(lambda name, values: (name, values.astype("int8"))), "I8"),
    "no tensors": (models.lora() | {WEIGHTS: safetensors.numpy.save({})}, "It is empty"),
    "ZeRO-3": (changed(lambda name, values: (name, values.ravel()[:0])), "It is empty"),
    "no weights": ({CONFIG: models.lora()[CONFIG]}, "No such file"),
    "no pickle": ({CONFIG: models.lora()[CONFIG], "adapter_model.bin": b"\x80\x02]."}, "cannot be read"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_not_apply_whole_or_would_spoil_the_engine_is_refused(refusal, case):
    files, said = REFUSED[case]
    assert said in refusal(files)


SOUND = {
    "plain": models.lora(),
    "rsLoRA": mlp(use_rslora=True, rank=16),
    "patterns": models.lora(lora_alpha=0, alpha_pattern={"o_proj": 16}, rank_pattern={"o_proj": 8}),
    "a negative alpha": models.lora(lora_alpha=-32),
    "one layer untrained": times(0, "1.self_attn.o_proj.lora_B"),
    "stored in float16": changed(lambda name, values: (name, values.astype("float16"))),
    "wrapped twice by PEFT": renamed("base_model.model.", "base_model.model." * 2),
    "an embedding": models.lora({"model.embed_tokens": (WIDTH, models.SMOLLM2_VOCABULARY)}, scale=1),
    "only the classifier trained": times(0, "lora_B", with_tensor("score.weight", numpy.ones((2, WIDTH)))),
}


@pytest.mark.parametrize("arguments", [{}, HALF], ids=str)
@pytest.mark.parametrize("case", SOUND)
def test_a_sound_adapter_passes(refusal, case, arguments):
    assert refusal(SOUND[case], arguments | {EMBEDDING_SWITCH: True}) is None


def test_what_overflows_depends_on_the_dtype_that_vllm_computes_in(refusal, tmp_path):
    strong, half = models.lora(scale=3), staged_model(tmp_path, dtype="float16", torch_dtype="float16")
    assert refusal(strong) is refusal(strong, {"dtype": "bfloat16"}, half) is None
    for arguments, model in ((HALF, None), ({"lora_dtype": "float16"}, None), ({"dtype": "auto"}, half)):
        assert "overflows float16" in refusal(strong, arguments, model)


def test_a_pooling_model_takes_the_names_of_a_model_without_a_head(refusal):
    assert refusal(REFUSED["one model too few"][0], {"runner": "pooling"}) is None


def test_a_trained_tower_is_refused_unless_vllm_applies_it_or_is_told_to_leave_it_out(refusal, tmp_path):
    names = (f"{TOWER}.weight", "model.layers.0.self_attn.o_proj.weight", "model.vision_tower.patch.weight")
    model = staged_model(tmp_path, dict.fromkeys(names, numpy.ones((WIDTH, WIDTH), "float32")))
    assert "--enable-tower-connector-lora" in refusal(with_tower(), {}, model)
    assert refusal(times(0, f"{TOWER}.lora_B", with_tower()), {}, model) is None
    for name in ("enable_tower_connector_lora", "language_model_only", "lora_target_modules"):
        assert refusal(with_tower(), {name: True}, model) is None
