"""Leaves unread the tensors that this rank is known to throw away. In doubt, a tensor is read.

On an untested vLLM none is skipped, so what only the skipping needs of vLLM is imported late.
"""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable
from typing import Any, Literal

from vllm.config import get_current_vllm_config_or_none

from modelstage.model.layout import HF_INDEX
from modelstage.model.stages import EMBEDDING, HEAD, MTP, appended_layers, layer_of
from modelstage.staged import ShardRead, StagedModel
from modelstage_vllm import compat
from modelstage_vllm.loader.weight_files import stock_loader

Route = Literal["mapped", "unmapped", "unknown"]

_MAPPER = r"self\.hf_to_vllm_mapper"
_LOADER = r"AutoWeightsLoader\(self(?:, ignore_unexpected_\w+=[^()\n]*)?\)"
_HANDS_ON = re.compile(
    rf"(?:loader = {_LOADER}\n(?:return |\w+ = )loader|return {_LOADER})\.load_weights\("
    rf"(?:weights|(?P<mapped>weights, mapper={_MAPPER}|{_MAPPER}\.apply\(weights\)))\)$",
    re.MULTILINE,
)
_BOTH = (EMBEDDING, HEAD)
# One checkpoint may hold a model and its draft for multi-token prediction (MTP).
# vLLM's drafts that drop their target's tensors only after reading them, each with those that it borrows.
# The layers of these are numbered on from the target's.
NUMBERED = {
    "BailingMoeV25MTPModel": _BOTH,
    "BailingMoeV3MTPModel": _BOTH,
    "DeepSeekMTP": (EMBEDDING,),
    "DeepSeekV4MTP": (),
    "Glm4MoeLiteMTP": (),
    "Glm4MoeMTP": _BOTH,
    "Glm5NextMTP": (),
    "GlmOcrMTP": _BOTH,
    "HYV3MTP": _BOTH,
    "HYV4MTP": _BOTH,
    "KimiK3MTP": (),
    "OpenPanguMTP": (),
    "Step3p5MTP": (EMBEDDING,),
    "Step5MTP": _BOTH,
}
# The layers of these have "mtp" in their names.
NAMED = {
    "DSparkDeepseekV4ForCausalLM": _BOTH,
    "ErnieMTP": _BOTH,
    "Exaone4_5_MTP": _BOTH,
    "ExaoneMoeMTP": _BOTH,
    "InklingMTP": _BOTH,
    "LongCatFlashMTP": (),
    "MiMoMTP": _BOTH,
    "MiMoV2MTP": _BOTH,
    "MiniMaxM3MTP": _BOTH,
    "NemotronShortcutMTP": _BOTH,
    "Qwen4ExpMTP": _BOTH,
}
_TOWER = re.compile(r"(model\.)?(visual|vision_tower|vision_model|audio_tower|audio_encoder)\.")
Unused = Callable[[str], bool]
"""Whether the tensor of this name would be thrown away."""


def in_any_load(model: Any, model_config: Any) -> Unused:
    """All that a reload skips. Experts may have moved by then, and vLLM also lists a checkpoint by one."""
    if not compat.is_tested():
        return _either()
    return _either(
        getattr(model, "is_unused_checkpoint_weight", None), _on_another_stage(model, model_config)
    )


def in_first_load(
    staged: StagedModel, model: Any, model_config: Any, load_config: Any, *, draft: bool
) -> Unused:
    if not compat.is_tested():
        return _either()
    stock = stock_loader(load_config)
    rules = [_other_experts(stock, model, model_config), in_any_load(model, model_config)]
    if draft or model_config.runner_type == "draft":
        # Not by its mapper: some drafts note the names that they drop, to decide what to borrow.
        return _either(*rules, of_the_target(model))
    return _either(
        *rules,
        _in_language_shards(stock, staged, model, model_config),
        of_the_draft(model, model_config.hf_text_config),
        dropped_by(model),
    )


def without(reads: list[ShardRead], names: set[str]) -> list[ShardRead]:
    return [ShardRead(read.shard, [t for t in read.tensors if t.name not in names]) for read in reads]


def _either(*rules: Unused | None) -> Unused:
    given = [rule for rule in rules if rule]
    return lambda name: any(rule(name) for rule in given)


def _other_experts(stock: Any, model: Any, model_config: Any) -> Unused | None:
    """--enable-ep-weight-filter, by the default loader's own code."""
    from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

    if get_current_vllm_config_or_none() is None:
        return None
    takes_model = "model" in inspect.signature(stock._init_ep_weight_filter).parameters  # Not in vLLM 0.32.
    stock._init_ep_weight_filter(*([model] if takes_model else []), model_config)
    local = stock.local_expert_ids
    return None if local is None else lambda name: should_skip_weight(name, local)


def _in_language_shards(stock: Any, staged: StagedModel, model: Any, model_config: Any) -> Unused | None:
    """--mm-encoder-only, by the default loader's own code. It knows only whole shards."""
    from vllm.model_executor.model_loader.weight_utils import filter_mm_encoder_only_safetensors_files

    stock._init_mm_encoder_only_weight_filter(model, model_config)
    if not (prefixes := stock._encoder_only_lm_prefixes):
        return None
    paths = {str(staged.path / path): path for path in staged.main_shards}
    kept = filter_mm_encoder_only_safetensors_files(
        list(paths), str(staged.path), HF_INDEX, prefixes, weights_mapper=stock._encoder_only_weights_mapper
    )
    dropped = staged.reads([path for file, path in paths.items() if file not in kept])
    return {tensor.name for read in dropped for tensor in read.tensors}.__contains__ if kept else None


def _on_another_stage(model: Any, model_config: Any) -> Unused:
    from vllm.model_executor.models.utils import PPMissingLayer

    modules = model.named_modules(remove_duplicate=False)
    missing = {name for name, module in modules if isinstance(module, PPMissingLayer)}
    configs = (model_config.hf_config, model_config.hf_text_config)
    if any(getattr(config, "tie_word_embeddings", False) for config in configs):
        # A model may fill its head from the embedding, or the reverse. Only numbered layers are sure.
        missing = {name for name in missing if name.rpartition(".")[2].isdecimal()}
    mapper = getattr(model, "hf_to_vllm_mapper", None)

    def elsewhere(name: str) -> bool:
        # Engram tables are named after one layer, and may be used on another stage.
        if not missing or ".engram." in name:
            return False
        parts = ((mapper.map_name(name) if mapper else name) or "").split(".")
        return any(".".join(parts[:length]) in missing for length in range(1, len(parts)))

    return elsewhere


def dropped_by(model: Any) -> Unused:
    """Follows a tensor's name down a model as vLLM's `AutoWeightsLoader` will, to see whether it is dropped.

    A mapper's None or a switched-off tower proves nothing by itself: some models rename or take tensors
    before either applies. So a name is followed only through modules whose source shows that they pass all.
    """
    from vllm.model_executor.models.utils import StageMissingLayer

    def dropped(name: str) -> bool:
        module = model
        while module is not None:
            if isinstance(module, StageMissingLayer):
                return True
            if (route := route_of(module.__class__)) == "unknown":
                return False
            if route == "mapped" and (mapper := module.hf_to_vllm_mapper):
                if getattr(mapper, "weights_transforms", None):  # They see every tensor first.
                    return False
                if (mapped := mapper.map_name(name)) is None:
                    return True
                name = mapped
            child, _, name = name.partition(".")
            module = module._modules.get(child)
        return False

    return dropped


@functools.cache
def route_of(kind: Any) -> Route:
    """How the modules of this class pass tensors on to their children."""
    if not hasattr(kind, "load_weights"):
        return "unmapped"
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(kind.load_weights))).body
    except (OSError, SyntaxError, TypeError, ValueError):
        return "unknown"
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return "unknown"
    uses = sum(isinstance(node, ast.Name) and node.id == "weights" for node in ast.walk(function))
    # Nested statements stay indented, so only a call that always runs is found.
    text = "\n" + "\n".join(map(ast.unparse, function.body))
    call = _HANDS_ON.search(text)
    if uses != 1 or not call or text[call.start() - 1] != "\n":
        return "unknown"
    if re.search(r"self\.[\w.]+ \|?= |self\.\w+\(", text[: call.start()]):  # It may change itself first.
        return "unknown"
    return "mapped" if call["mapped"] else "unmapped"


def of_the_target(draft: Any) -> Unused | None:
    """Whether a tensor is only the target's. None for a draft whose way of loading is not known here."""
    kind = _loading_class(draft)
    if kind not in NUMBERED | NAMED:
        return None
    own = _appended_layers(getattr(draft, "config", None)) if kind in NUMBERED else range(0)
    if kind in NUMBERED and not own:
        return None
    others = [_TOWER, *(part for part in _BOTH if part not in (NUMBERED | NAMED)[kind])]

    def unused(name: str) -> bool:
        if "mtp" in name:
            return False
        if (layer := layer_of(name)) is not None:
            return layer not in own
        return any(pattern.match(name) for pattern in others)

    return unused


def of_the_draft(target: Any, config: Any) -> Unused | None:
    """Whether a tensor is a draft's, and the target has no place for it."""
    if not _loading_class(target):
        return None
    members = itertools.chain(target.named_modules(), target.named_parameters(), target.named_buffers())
    names = [name for name, _ in members]
    named = not any("mtp" in name for name in names)
    numbered = set(_appended_layers(config)) - {layer_of(f"{name}.") for name in names}

    def unused(name: str) -> bool:
        # Some checkpoints count the layers of engram tables from one.
        return (named and bool(MTP.search(name))) or (layer_of(name) in numbered and "engram" not in name)

    return unused


def _appended_layers(config: Any) -> range:
    keys = ("num_hidden_layers", "num_nextn_predict_layers")
    return appended_layers(*(getattr(config, key, None) for key in keys))


def _loading_class(model: Any) -> str:
    """The name of the class that defines the model's `load_weights`, if it is one of vLLM's own."""
    kind = next((kind for kind in type(model).__mro__ if "load_weights" in vars(kind)), object)
    return kind.__name__ if kind.__module__.startswith("vllm.") else ""
