"""What a rank leaves unread, vLLM's own model classes would have thrown away."""

import dataclasses
import re
from collections.abc import Callable

import pytest

from modelstage import stage
from modelstage.staged import StagedModel
from modelstage.status.records import read_records
from testbed import models
from testbed.architectures import rewritten, saved
from testbed.engine import on_gpu
from tests.contract.checkpoints import DraftInside

pytestmark = [pytest.mark.contract, pytest.mark.engine, *([] if on_gpu() else [pytest.mark.slow])]

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
STAGES = {"pipeline_parallel_size": 2}
TWO_RANKS = {"tensor_parallel_size": 2}
EXPERT_RANKS = TWO_RANKS | {"enable_expert_parallel": True}
EXPERT_FILTER = {"enable_ep_weight_filter": True}
NOTHING = "^$"


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable
    classes: tuple[str, ...]
    skipped: tuple[str, ...]
    """For each rank, a pattern of the names that it must not read. It must read all others."""
    arguments: dict = dataclasses.field(default_factory=dict)
    layout: dict = dataclasses.field(default_factory=dict)


def plain(architecture, **settings):
    return lambda _: saved(architecture, **settings)


def with_named_draft(architecture, layer, prefix, norms, projection):
    """The draft is a copy of one of the model's layers, with norms and a projection of its own."""

    def edit(tensors):
        source = f"model.layers.{layer}."
        added = {name.replace(source, prefix): t for name, t in tensors.items() if name.startswith(source)}
        added |= {f"{name}.weight": tensors["model.norm.weight"] for name in norms}
        added[f"{projection}.weight"] = tensors[f"{source}self_attn.o_proj.weight"].repeat(1, 2)
        return tensors | {name: tensor.flip(0) for name, tensor in added.items()}

    return lambda folder: rewritten(saved(architecture), folder, edit, num_nextn_predict_layers=1)


def mimo(_):
    return models.with_draft(models.TINY, vocabulary=512)


deepseek, glm, glm_lite = (
    DraftInside(name, ()).build
    for name in ("DeepseekV3ForCausalLM", "Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM")
)
ernie = with_named_draft(
    "Ernie4_5_MoeForCausalLM",
    0,
    "model.mtp_block.0.",
    ("model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"),
    "model.mtp_linear_proj.0",
)
qwen_next = with_named_draft(
    "Qwen3NextForCausalLM",
    1,
    "mtp.layers.0.",
    ("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"),
    "mtp.fc",
)

TARGET = r"^model\.layers\.[01]\."
APPENDED = r"^model\.layers\.2\."
# The checkpoint, the classes of the model and of its draft, and what each of the two skips.
DRAFTS = {
    "deepseek": (deepseek, "DeepseekV3ForCausalLM", "DeepSeekMTPModel", APPENDED, f"{TARGET}|^lm_head"),
    "glm": (glm, "Glm4MoeForCausalLM", "Glm4MoeMTPModel", APPENDED, TARGET),
    "glm lite": (
        glm_lite,
        "Glm4MoeLiteForCausalLM",
        "Glm4MoeLiteMTPModel",
        APPENDED,
        f"{TARGET}|^lm_head|^model.embed",
    ),
    "mimo": (mimo, "MiMoForCausalLM", "MiMoMTPModel", "mtp", TARGET),
    "ernie": (ernie, "Ernie4_5_MoeForCausalLM", "ErnieMTPModel", "mtp", TARGET),
    "qwen": (qwen_next, "Qwen3NextForCausalLM", "Qwen3NextMTP", "mtp", f"{TARGET}|^model.norm"),
}
CASES = {}
for family, (build, target, draft, by_target, by_draft) in DRAFTS.items():
    CASES[f"{family}, the model"] = Case(build, (target,), (by_target,))
    CASES[f"{family}, its draft"] = Case(build, (target, draft), (by_draft,), MTP)

MIMO = ("MiMoForCausalLM", "MiMoMTPModel")
# vLLM switches the head off, and then builds a classifier from two of its rows.
RERANKER = {"classifier_from_token": ["a", "b"], "method": "from_2_way_softmax"}
CASES["a reranker, which uses its missing head"] = Case(
    plain("LlamaForCausalLM"),
    ("LlamaForCausalLM",),
    (NOTHING,),
    {"runner": "pooling", "convert": "classify", "hf_overrides": RERANKER},
)
if on_gpu():  # The CPU environment lacks torchvision, and divides no experts.
    VL = ("Qwen3VLForConditionalGeneration",)
    CASES["no tower"] = Case(plain(*VL), VL, ("visual",), {"language_model_only": True})
    CASES["only the tower"] = Case(plain(*VL), VL, ("language_model|lm_head",), {"mm_encoder_only": True})
    MOE = ("Qwen3MoeForCausalLM",)
    HALVES = (r"\.experts\.[23]\.", r"\.experts\.[01]\.")
    BALANCED = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 2}}
    CASES |= {
        "experts, not asked": Case(plain(*MOE), MOE, (NOTHING,) * 2, {}, EXPERT_RANKS),
        "experts": Case(plain(*MOE), MOE, HALVES, EXPERT_FILTER, EXPERT_RANKS),
        "experts, with copies": Case(
            plain(*MOE), MOE, (r"\.experts\.3\.", r"\.experts\.2\."), EXPERT_FILTER | BALANCED, EXPERT_RANKS
        ),
        "experts of a draft": Case(
            deepseek,
            DraftInside.classes,
            tuple(f"{TARGET}|^lm_head|{half}" for half in HALVES),
            EXPERT_FILTER | MTP,
            EXPERT_RANKS,
        ),
        "the tower on the first stage": Case(
            plain(*VL),
            VL,
            (r"layers\.1\.|language_model\.norm|lm_head", r"layers\.0\.|embed_tokens|visual"),
            {},
            STAGES,
        ),
    }
else:
    CASES["a draft, on two ranks"] = Case(mimo, MIMO, (TARGET,) * 2, MTP, TWO_RANKS)


def probe_cases(root):
    trials = {}
    for name, case in CASES.items():
        (state := root / name / "state").mkdir(parents=True)
        local = case.build(root / name / "local")
        staged = stage(local.as_uri(), root / name / "staged")
        extra = {"modelstage": {"state_dir": str(state), "verify": "off"}}
        ours = {"model": str(staged.path), "load_format": "modelstage", "model_loader_extra_config": extra}
        for way, arguments in (("local", {"model": str(local)}), ("ours", ours)):
            trial = {"layout": case.layout, "classes": case.classes, "device": "cpu"}
            trials[name, way] = trial | {"arguments": arguments | case.arguments}
    return trials


@pytest.mark.parametrize("name", CASES)
def test_a_rank_reads_only_its_part_and_gets_what_the_default_loader_gives(probed, name):
    root, outcomes = probed[__name__]
    local, ours = outcomes[name, "local"], outcomes[name, "ours"]
    assert not "".join(rank.get("crash") or rank.get("message", "") for rank in local + ours)
    assert [rank["parameters"] for rank in ours] == [rank["parameters"] for rank in local]
    sizes = {
        t.name: t.size for read in StagedModel.open(root / name / "staged").reads() for t in read.tensors
    }
    loads = [record.load for record in read_records(root / name / "state").values() if record.load]
    loaded = {int(load.rank): load.loaded_bytes for load in loads}
    for rank, (outcome, skipped) in enumerate(zip(ours, CASES[name].skipped, strict=True)):
        wanted = sorted(tensor for tensor in sizes if not re.search(skipped, tensor))
        assert outcome["received"] == wanted
        assert loaded[rank] == sum(sizes[tensor] for tensor in wanted)
