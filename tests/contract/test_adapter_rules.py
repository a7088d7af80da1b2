"""Our judgement of an adapter, against vLLM's own and against real architectures."""

import json
import typing

import pytest

from modelstage import ModelstageError, stage
from modelstage.model.adapter_fit import (
    ARGUMENTS,
    DEFAULT_MAX_RANK,
    MAX_RANKS,
    BaseModel,
    check_fit,
    scale_of,
)
from modelstage.model.headers import Tensor
from modelstage_vllm.engine.adapter_checks import check_adapters
from testbed import architectures, models, quantized
from testbed.checkpoints import write_files

pytestmark = [pytest.mark.contract, pytest.mark.engine]

PLAIN = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}
EVERY_PART = {"enable_tower_connector_lora": True, "enable_lora_embedding_modules": True}
CHANGES = [
    *(
        {},
        {"r": 16},
        {"r": 17},
        {"r": 0},
        {"r": None},
        {"target_modules": "all-linear"},
        {"use_rslora": True},
    ),
    *({"rank_pattern": pattern} for pattern in (None, {"a": 16}, {"a": 32})),
    *({"modules_to_save": names} for names in (None, [], ["score", "classifier"], ["lm_head"])),
    *({"bias": bias} for bias in ("none", "all", None)),
    *({"init_lora_weights": init} for init in (False, "Gaussian", "eva", "orthogonal", "mica", "lora_ga")),
    *({"init_lora_weights": init} for init in ("pissa", "olora", "loftq")),
    *({name: on} for name in ("use_dora", "lora_bias", "use_qalora") for on in (True, False)),
    *(
        {name: on}
        for name in ("alora_invocation_tokens", "layer_replication", "use_bdlora")
        for on in ([1], None)
    ),
    {"task_type": "SEQ_CLS"},
    *({"lora_alpha": alpha} for alpha in (-16, 0.5, "16", None)),
    {"alpha_pattern": {"^model.layers.0.*": 8}},
]


def passes(check):
    try:
        check()
    except (ModelstageError, ValueError, TypeError):
        return False
    return True


@pytest.mark.parametrize(
    "config", [*(PLAIN | change for change in CHANGES), {"peft_type": "IA3"}], ids=json.dumps
)
def test_we_refuse_the_configs_that_vllm_refuses_and_no_other(config):
    from vllm.config.lora import LoRAConfig
    from vllm.lora.peft_helper import PEFTHelper

    ours = passes(lambda: check_fit("a", config, [], BaseModel([], {}), DEFAULT_MAX_RANK))
    assert ours == passes(lambda: PEFTHelper.from_dict(config).validate_legal(LoRAConfig()))


def test_the_ranks_that_we_advise_are_those_that_vllm_takes():
    from vllm.config.lora import MaxLoRARanks

    assert typing.get_args(MaxLoRARanks) == MAX_RANKS


@pytest.mark.parametrize(
    "name",
    ["lm_head.weight", "a.q_proj.lora_B.bias", "a.q_proj.lora_magnitude_vector", "a.lora_A.default.weight"],
)
def test_a_tensor_that_we_call_no_lora_matrix_is_none_to_vllm(name):
    from vllm.lora.utils import parse_fine_tuned_lora_name

    with pytest.raises(ModelstageError, match="no LoRA matrix"):
        check_fit("a", PLAIN, [Tensor(name, "F32", (1,), 0, 4)], BaseModel([], {}), None)
    with pytest.raises(ValueError, match="unsupported"):
        parse_fine_tuned_lora_name(name)


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize(
    "module", ["model.layers.0.q_proj", "model.layers.1.q_proj", "model.layers.1.xv_proj"]
)
def test_we_scale_each_module_as_vllm_does(module, rslora):
    from vllm.lora.peft_helper import PEFTHelper

    patterns = {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"layers.0.q_proj": 3, "v_proj": 5}}
    config = PLAIN | patterns | {"use_rslora": rslora}
    assert scale_of(module, config) == PEFTHelper.from_dict(config).get_rank_and_scaling(module)[1]


@pytest.mark.parametrize(
    ("dtype", "file"),
    [
        *((dtype, "adapter_model.safetensors") for dtype in ("float64", "float16", "bfloat16")),
        ("float32", "adapter_model.bin"),
    ],
)
def test_weights_are_judged_by_their_values_however_torch_saved_them(dtype, file, tmp_path):
    import safetensors.torch
    import torch

    def judge(scale):
        files = models.lora(scale=scale)
        weights = safetensors.torch.load(files.pop("adapter_model.safetensors"))
        save = torch.save if file.endswith(".bin") else safetensors.torch.save_file
        save(
            {key: weights[key].to(getattr(torch, dtype)) for key in weights},
            write_files(files, tmp_path) / file,
        )
        check_adapters([("a", str(tmp_path))], None, 16, {"dtype": "float16"})

    judge(scale=0.5)
    with pytest.raises(ModelstageError, match="overflows float16"):
        judge(scale=2)


def test_an_adapter_of_the_head_is_refused_exactly_where_vllm_would_leave_that_out(tmp_path):
    from vllm.config.lora import LoRAConfig

    base = stage(models.llama_weights(models.TINY), tmp_path / "base")
    files = models.lora({"lm_head": (models.SMOLLM2_VOCABULARY, models.TINY.hidden)})
    named = [("head", str(write_files(files, tmp_path / "head")))]
    check_adapters(named, base, 16, EVERY_PART)
    applied = getattr(LoRAConfig(), "enable_embedding_modules", True)
    assert passes(lambda: check_adapters(named, base, 16)) == applied


def test_we_know_vllms_arguments_by_their_names():
    from vllm.engine.arg_utils import EngineArgs

    assert set(ARGUMENTS) - set(EngineArgs.__dataclass_fields__) <= {"enable_lora_embedding_modules"}


def every_linear_layer(architecture, folder):
    """By the names that PEFT would give them, which are not always those of the checkpoint."""
    import torch
    import transformers

    kind = getattr(transformers, architecture)
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(folder))
    linear = ((name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    return {name: (each.out_features, each.in_features) for name, each in linear}


def holds_to_its_own(architecture, folder, tmp_path):
    modules, base = every_linear_layer(architecture, folder), stage(folder, tmp_path / "base")
    wider = {name: (3 * outputs + 1, 3 * inputs + 1) for name, (outputs, inputs) in modules.items()}
    deeper = {name.replace(".1.", ".7.", 1): shape for name, shape in modules.items()}
    for name, shapes in (("own", modules), ("wider", wider), ("deeper", deeper)):
        write_files(models.lora(shapes), tmp_path / name)
    check_adapters([("own", str(tmp_path / "own"))], base, 16, EVERY_PART)
    for name in ("wider", "deeper"):
        with pytest.raises(ModelstageError, match=f"^adapter_incompatible: The adapter '{name}'"):
            check_adapters([(name, str(tmp_path / name))], base, 16)


@pytest.mark.parametrize("architecture", architectures.CONFIGS)
def test_a_model_takes_an_adapter_of_its_own_size_and_no_other(architecture, tmp_path):
    holds_to_its_own(architecture, architectures.saved(architecture), tmp_path)


@pytest.mark.parametrize("scheme", quantized.FORMATS)
def test_so_does_a_quantized_one(scheme, tmp_path):
    folder = quantized.quantized(architectures.saved("LlamaForCausalLM"), tmp_path / "packed", scheme)
    holds_to_its_own("LlamaForCausalLM", folder, tmp_path)
