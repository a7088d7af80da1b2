"""Whether a LoRA adapter fits a model, and what it would do to it. tests/contract holds this to vLLM.

vLLM pads a matrix that is too small and ignores a layer that the model lacks, and then answers nonsense. But
an adapter names modules as transformers builds them, a checkpoint as they were once saved, and vLLM maps both
to its own. So much is not known, and only what is known can refuse an adapter.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.contents import shorten
from modelstage.model.headers import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DEFAULT_MAX_RANK = 16
MAX_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's --max-lora-rank takes."""
HEADS = ("classifier", "score")
"""The only modules that an adapter may replace whole."""

_REQUIRED = ("r", "lora_alpha", "target_modules")
_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "replicated layers",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
}
# Any other way to initialise an adapter, such as PiSSA, also changes the base model's weights.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")

PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "down", "gate_up")}
"""Each of these has the width of its model on one side."""
EMBEDDING, HEAD = "embed_tokens", "lm_head"
_USUAL_MODULES = PROJECTIONS | {EMBEDDING, HEAD, "experts", "gate", "router", "w1", "w2", "w3"}
# Releases of transformers add, drop and reorder these, as in model.language_model and language_model.model.
_WRAPPERS = ("model", "language_model", "base_model")
_UNPACKED = ("F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_NUMBERED = re.compile(r"(.+?)\.([0-9]{1,9})(?:\.|$)")

EMBEDDING_SWITCH = "enable_lora_embedding_modules"
_SWITCHES = {
    "enable_tower_connector_lora": "visual|vision_tower|vision_model|audio_tower|multi_modal_projector",
    EMBEDDING_SWITCH: f"{EMBEDDING}|{HEAD}",
}
_PARTS = ("lora_target_modules", "language_model_only")
ARGUMENTS = ("dtype", "lora_dtype", "runner", "convert", "hf_overrides", *_PARTS, *_SWITCHES)
"""Those of vLLM's engine arguments that bear on an adapter."""

_MATRIX = re.compile(r"(?:base_model\.model\.)*(.+)\.lora_(?:([AB])\.weight|(embedding)_([AB]))")
# vLLM skips copies of base weights and, for some models, the draft's layers. Fused experts are stacked.
_SKIPPED = re.compile(r"\.(embed_tokens|lm_head)\.base_layer\.weight$|(^|\.)mtp\.")
_NOT_JUDGED = re.compile(rf"\.experts\.(w\d\.|base_layer\.)?lora_|(^|\.)({'|'.join(HEADS)})\.")
_FLOAT16_MAX = 65504.0
_FLOAT32_ROOM = 2.0**96  # It ends at 2**128, as bfloat16 does. The rest is for the model's own values.

_OTHER_MODEL = "Serve it with the base model that it was trained on."
_UNWRAP = "Save it from the model itself, without a wrapper such as torch.compile's, or rename it."
_MERGE = "Save it as a plain LoRA, or merge it into its base model and publish that."

Config = Mapping[str, Any]
Shape = tuple[int, int]
"""Outputs and inputs."""
Problem = tuple[str, str]
"""A sentence, and what to do about it."""


def parse_config(data: bytes) -> dict[str, Any]:
    """Empty if it is no JSON object, which staging reports with the line at fault."""
    try:
        config = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def check_not_empty(tensors: Sequence[Tensor], path: str) -> None:
    """DeepSpeed's ZeRO-3 and FSDP leave such a file if the weights were not gathered before the save."""
    hollow = next((tensor for tensor in tensors if 0 in tensor.shape), None)
    if hollow or not tensors:
        why = f"{shorten(hollow.name)} has the shape {list(hollow.shape)}" if hollow else "it has no tensors"
        raise ModelstageError(
            Reason.ADAPTER_INCOMPATIBLE,
            f"{path} holds no adapter. It is empty: {why}.",
            "Save it again. Under DeepSpeed's ZeRO-3 or FSDP, gather its weights first.",
            path=path,
        )


def unsupported_feature(config: Config) -> str | None:
    """A sentence about the first thing in the config that vLLM cannot run."""
    if missing := [key for key in _REQUIRED if key not in config]:
        kind = shorten(str(config.get("peft_type", "LORA")))
        why = "" if kind == "LORA" else f" It is of the type {kind}, and vLLM runs only LoRA."
        return f"Its {ADAPTER_CONFIG} lacks {', '.join(missing)}.{why}"
    if not isinstance(config["r"], int | float) or config["r"] <= 0:
        return f"Its rank r is {shorten(repr(config['r']))}, which is no positive number."
    try:
        scale_of("", config)
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error):
        return "Its lora_alpha, alpha_pattern or rank_pattern is not what PEFT writes."
    for key, feature in _FEATURES.items():
        if config.get(key):
            return f"It sets {key}, and vLLM does not support {feature}."
    if config.get("bias", "none") != "none":
        return "It sets bias, and vLLM does not support biases."
    saved = config.get("modules_to_save")
    if isinstance(saved, list) and (whole := [shorten(str(name)) for name in saved if name not in HEADS]):
        return f"Its modules_to_save replaces {abbreviate(whole)}, and vLLM can replace only a classifier."
    if isinstance(init := config.get("init_lora_weights"), str) and init.lower() not in _PLAIN_INITS:
        return f"Its init_lora_weights is {shorten(init)!r}, which expects changed base weights."
    return None


def scale_of(module: str, config: Config) -> float:
    """What the product of the module's matrices is multiplied by. It tries every pattern."""

    def setting(default: str, patterns: str) -> float:
        values = {key: math.fabs(value) for key, value in (config.get(patterns) or {}).items()}
        matches = [value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", module)]
        return matches[0] if matches else math.fabs(config[default])

    rank = setting("r", "rank_pattern")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def declared_rank(config: Config) -> int:
    """The highest of `r` and of the ranks for single modules."""
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)


class BaseModel:
    """What a model's headers prove, with the engine's `arguments`. Pre-sharded slices are not `whole`."""

    def __init__(
        self,
        tensors: Iterable[Tensor],
        config: Config,
        arguments: Mapping[str, Any] = {},
        *,
        whole: bool = True,
    ) -> None:
        self._given = {name: str(arguments[name]) for name in ARGUMENTS if arguments.get(name)}
        self._blocks: set[str] = set()
        self._shapes: dict[str, set[Shape | None]] = defaultdict(set)
        self._layers: dict[str, int] = defaultdict(int)
        self._parts: set[str] = set()
        self._configs = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
        self._sizes: set[int] = set()
        usual = set()
        for tensor in tensors:
            name = _key(tensor.name)
            self._parts.update(parts := name.split("."))
            self._sizes.update(tensor.shape)
            if parts[-2:-1] and parts[-2] in PROJECTIONS:
                self._blocks.add(_block(tensor.name.rpartition(".")[0]))
            if len(tensor.shape) > 1:
                usual.add(not _USUAL_MODULES.isdisjoint(parts))
            if numbered := _NUMBERED.match(name):
                self._layers[numbered[1]] = max(self._layers[numbered[1]], int(numbered[2]) + 1)
            if whole and parts[-1] == "weight":
                self._shapes[name.removesuffix(".weight")].add(_true_shape(tensor))
        self._only_usual_modules = usual == {True}
        self._has_matrices = bool(usual)

    @property
    def is_float16(self) -> bool:
        """Whether vLLM computes the model or its adapters in it. Any other type reaches 1e38."""
        stored = [each.get("dtype") or each.get("torch_dtype") for each in self._configs]
        asked = self._given.get("dtype", "auto")
        types = [*(stored if asked == "auto" else [asked]), self._given.get("lora_dtype")]
        return any(each in ("float16", "half", "torch.float16") for each in types)

    @property
    def takes_parts(self) -> bool:
        """Whether the user has told vLLM to leave out parts of every adapter."""
        return not self._given.keys().isdisjoint(_PARTS)

    def missing_flag(self, module: str) -> str | None:
        """Without which vLLM would pass over the module."""
        needed = (name for name, parts in _SWITCHES.items() if re.search(rf"(^|\.)({parts})(\.|$)", module))
        name = next((name for name in needed if name not in self._given), None)
        return f"--{name.replace('_', '-')}" if name and self._has_matrices and not self.takes_parts else None

    def is_misnamed(self, module: str) -> bool:
        """vLLM passes over such a module in silence. torch.compile, DDP and FSDP each add a name."""
        parts = module.split(".")
        if any((part.startswith("_") or part == "module") and part not in self._parts for part in parts):
            return True
        # Beyond this, it is certain only of a model like Llama, and where vLLM maps no names.
        plain = {each.removeprefix("model.").partition(".")[0] for each in self._blocks} == {"layers"}
        mapped = "expert" in module or module.startswith("model.language_model.")
        if mapped or not (plain and self._only_usual_modules and parts[-1] in PROJECTIONS):
            return False
        names = {_block(module), *([f"model.{_block(module)}"] if self._may_pool() else [])}
        return names.isdisjoint(f"model.{each.removeprefix('model.')}" for each in self._blocks)

    def _may_pool(self) -> bool:
        """vLLM then also takes the names of a model without a head."""
        asked = {self._given.get("runner"), self._given.get("convert")} & {"pooling", "embed", "classify"}
        generates = "ForCausalLM" in str(self._configs[0].get("architectures"))
        return bool(asked) or "hf_overrides" in self._given or not generates

    def shapes_of(self, module: str) -> list[Shape]:
        """Empty if it is not known. A head that is not stored is tied to the embedding."""
        key = _key(module)
        found = self._shapes.get(key) or (self._shapes.get(EMBEDDING) if key == HEAD else None) or {None}
        return [] if None in found else sorted(filter(None, found))

    def is_in_layers(self, module: str) -> bool:
        """Whether it is in a stack of layers that the checkpoint has under the same name."""
        numbered = _NUMBERED.match(_key(module))
        return bool(numbered and numbered[1] in self._layers)

    def missing_layer(self, module: str) -> int | None:
        """How many layers there are, if the module is in a later one."""
        numbered = _NUMBERED.match(_key(module))
        if not numbered or numbered[1] not in self._layers:
            return None
        # Layers that share their weights are stored once, and a copy may leave out the draft's layers.
        count = max(self._layers[numbered[1]], self.setting("num_hidden_layers"))
        return count if int(numbered[2]) >= count + self.setting("num_nextn_predict_layers") else None

    def lacks(self, kind: str) -> bool:
        """Certain only of a model like Llama, whose modules have the usual names in vLLM too."""
        return self._only_usual_modules and kind not in _USUAL_MODULES and kind not in self._parts

    def has_none_of(self, sizes: Iterable[int]) -> bool:
        """In any tensor. The norms have the model's width, however the matrices are packed or sliced."""
        return self._has_matrices and self._sizes.isdisjoint(sizes)

    def setting(self, name: str) -> int:
        """From config.json, or 0."""
        return max((each[name] for each in self._configs if isinstance(each.get(name), int)), default=0)


def _key(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _block(module: str) -> str:
    """What holds the module, in any layer."""
    return re.sub(r"\.[0-9]+\.", ".N.", module).rpartition(".")[0]


def _true_shape(tensor: Tensor) -> Shape | None:
    """Integers may be packed, and bitsandbytes keeps its bytes in one column of any type."""
    if tensor.dtype not in _UNPACKED or len(tensor.shape) != 2 or tensor.shape[1] == 1:
        return None
    return tensor.shape[0], tensor.shape[1]


def check_fit(
    name: str, config: Config, tensors: Iterable[Tensor], base: BaseModel, max_rank: int | None
) -> None:
    """An empty config says nothing of what the adapter is, and is left to vLLM."""
    if config and (problem := next(_problems(config, tensors, base, max_rank), None)):
        raise incompatible(name, *problem)


def check_effect(name: str, config: Config, lengths: Mapping[str, float], base: BaseModel) -> None:
    """For an adapter that fits. `lengths` has the length of each tensor's longest row."""
    if config and (problem := next(_bad_effects(config, lengths, base), None)):
        raise incompatible(name, *problem)


def incompatible(name: str, problem: str, remedy: str) -> ModelstageError:
    return ModelstageError(
        Reason.ADAPTER_INCOMPATIBLE, f"The adapter {name!r} cannot be used with this model. {problem}", remedy
    )


def _problems(
    config: Config, tensors: Iterable[Tensor], base: BaseModel, max_rank: int | None
) -> Iterator[Problem]:
    if feature := unsupported_feature(config):
        yield feature, _MERGE
    rank = declared_rank(config)
    modules: dict[tuple[str, bool], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for tensor in tensors:
        if _SKIPPED.search(tensor.name) or _NOT_JUDGED.search(tensor.name):
            continue
        if match := _MATRIX.fullmatch(tensor.name):
            modules[match[1], bool(match[3])][match[2] or match[4]] = tensor.shape
        else:
            yield f"It holds {_shown(tensor.name)}, which is no LoRA matrix.", _MERGE
    for (module, is_embedding), pair in modules.items():
        if len(pair) < 2:
            yield f"Its {_shown(module)} has only the matrix {', '.join(pair)}.", "Save the adapter again."
        elif problem := _misplaced(module, base):
            yield problem, _OTHER_MODEL
        elif len(pair["A"]) == len(pair["B"]) == 2:  # Those of a convolution have more.
            (rank_a, inputs), (outputs, rank_b) = pair["A"], pair["B"]
            if rank_a != rank_b:
                yield f"Its {_shown(module)} has the ranks {rank_a} and {rank_b}.", "Save the adapter again."
            rank = max(rank, rank_a)
            if problem := (_wrong_embedding if is_embedding else _wrong_shape)(module, inputs, outputs, base):
                yield problem, _OTHER_MODEL
    sizes = {size for pair in modules.values() for size in (*pair["A"][1:2], *pair["B"][:1])}
    if sizes and base.has_none_of(sizes):  # Whatever its modules are called.
        yield "No tensor of the model has any of its sizes.", _OTHER_MODEL
    for module in (module for module, _ in modules if base.is_misnamed(module)):
        problem = f"It changes {_shown(module)}, which is the name of no layer of the model."
        yield problem, _UNWRAP
    # Last, so that nobody restarts a server with a higher limit for an adapter that would still not fit.
    if max_rank and rank > max_rank:
        enough = next((allowed for allowed in MAX_RANKS if allowed >= rank), None)
        remedy = f"Raise --max-lora-rank to {enough}." if enough else "Merge it into its base model."
        yield f"Its rank is {rank}, and --max-lora-rank is {max_rank}.", remedy


def _bad_effects(config: Config, lengths: Mapping[str, float], base: BaseModel) -> Iterator[Problem]:
    """One value that overflows stays in vLLM's buffers as NaN, and spoils every later answer."""
    most, dtype = (_FLOAT16_MAX, "float16") if base.is_float16 else (_FLOAT32_ROOM, "the model's dtype")
    remedy = "Take a checkpoint from before its training diverged, or correct its lora_alpha."
    remedy += " If it is sound, use --dtype bfloat16." if base.is_float16 else ""
    gains: dict[str, float] = defaultdict(lambda: 1.0)  # By how much each module enlarges its input.
    for tensor, length in lengths.items():
        if _SKIPPED.search(tensor):
            continue
        match = _MATRIX.fullmatch(tensor)
        scale = scale_of(match[1], config) if match and "B" in match.groups() else 1.0
        if not (length < most and length * scale < most):  # NaN is not less than anything.
            yield f"Its {_shown(tensor)}, as scaled, is NaN, infinite or too large for {dtype}.", remedy
        gains[match[1] if match else tensor] *= length * scale
    blocks: dict[str, list[float]] = defaultdict(list)
    for module, gain in sorted(gains.items(), key=lambda item: -item[1]):
        # A norm squares what a module gives it, and an MLP multiplies the work of three modules.
        (block := blocks[module.rpartition(".")[0]]).append(gain)
        if max(gain * gain, math.prod(block[:3])) > most:
            yield f"Its {_shown(module)} enlarges values {gain:.0e} times, which overflows {dtype}.", remedy
        if gain and (flag := base.missing_flag(module)):
            problem = f"It changes {_shown(module)}, which vLLM would leave out."
            yield problem, f"Add {flag}, or merge it into its base model."
    if not any(gains.values()):
        problem = "It changes nothing, because its lora_alpha or a matrix of each module is zero."
        yield problem, "Use the base model, or save the adapter after its training."


def _misplaced(module: str, base: BaseModel) -> str | None:
    if base.lacks(kind := module.rpartition(".")[2]):
        return f"It changes {_shown(module)}, but the model has no {shorten(kind)}."
    if count := base.missing_layer(module):
        return f"It changes {_shown(module)}, but the model has only {count} layers."
    return None


def _wrong_shape(module: str, inputs: int, outputs: int, base: BaseModel) -> str | None:
    kind, shapes = module.rpartition(".")[2], base.shapes_of(module)
    takes = f"Its {_shown(module)} takes {inputs} inputs to {outputs} outputs"
    if not shapes:
        unseen = kind in PROJECTIONS and base.is_in_layers(module) and base.has_none_of((inputs, outputs))
        return f"{takes}, but no tensor of the model has either size." if unseen else None
    if kind == HEAD:  # vLLM pads a smaller one, and has no room for added tokens.
        most = base.setting("vocab_size")
        fits = any(inputs == width and outputs <= max(rows, most) for rows, width in shapes)
    else:  # Some models, such as GPT-2, store their matrices transposed.
        fits = (outputs, inputs) in shapes or (kind not in PROJECTIONS and (inputs, outputs) in shapes)
    return None if fits else f"{takes}, but the model's takes {shapes[0][1]} to {shapes[0][0]}."


def _wrong_embedding(module: str, tokens: int, width: int, base: BaseModel) -> str | None:
    shapes = base.shapes_of(module)
    fits = any(width == theirs and tokens in (rows, base.setting("vocab_size")) for rows, theirs in shapes)
    if fits or not shapes:
        return None
    has = f"Its {_shown(module)} has {tokens} tokens of width {width}"
    return f"{has}, but the model's has {shapes[0][0]} of width {shapes[0][1]}."


def _shown(name: str) -> str:
    return shorten(name.removeprefix("base_model.model."))
