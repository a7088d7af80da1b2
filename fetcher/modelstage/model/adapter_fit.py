"""Whether a LoRA adapter can fit a model, and what it would do to it. It refuses only what is certain.

vLLM pads a matrix that is too small and ignores a layer that the model lacks, and then answers nonsense.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.model.adapter_base import HEAD, PROJECTIONS, BaseModel
from modelstage.model.adapter_config import HEADS, MAX_RANKS, declared_rank, scale_of, unsupported_feature
from modelstage.model.contents import shorten
from modelstage.model.headers import Tensor

_MATRIX = re.compile(r"(?:base_model\.model\.)*(.+)\.lora_(?:([AB])\.weight|(embedding)_([AB]))")
# vLLM skips copies of base weights and, for some models, the draft's layers. Fused experts are stacked.
_SKIPPED = re.compile(r"\.(embed_tokens|lm_head)\.base_layer\.weight$|(^|\.)mtp\.")
_NOT_JUDGED = re.compile(rf"\.experts\.(w\d\.|base_layer\.)?lora_|(^|\.)({'|'.join(HEADS)})\.")
_FLOAT16_MAX = 65504.0
_FLOAT32_ROOM = 2.0**96  # It ends at 2**128, as bfloat16 does. The rest is for the model's own values.

_OTHER_MODEL = "Serve it with the base model that it was trained on."
_MERGE = "Save it as a plain LoRA, or merge it into its base model and publish that."

Problem = tuple[str, str]
"""A sentence, and what to do about it."""


def check_fit(
    name: str, config: Mapping[str, Any], tensors: Iterable[Tensor], base: BaseModel, max_rank: int | None
) -> None:
    """An empty config says nothing of what the adapter is, and is left to vLLM."""
    if config and (problem := next(_problems(config, tensors, base, max_rank), None)):
        raise incompatible(name, *problem)


def check_effect(name: str, config: Mapping[str, Any], lengths: Mapping[str, float], base: BaseModel) -> None:
    """For an adapter that fits. `lengths` has the length of each tensor's longest row."""
    if config and (problem := next(_bad_effects(config, lengths, base), None)):
        raise incompatible(name, *problem)


def incompatible(name: str, problem: str, remedy: str) -> ModelstageError:
    return ModelstageError(
        Reason.ADAPTER_INCOMPATIBLE, f"The adapter {name!r} cannot be used with this model. {problem}", remedy
    )


def _problems(
    config: Mapping[str, Any], tensors: Iterable[Tensor], base: BaseModel, max_rank: int | None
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
        yield (
            problem,
            "Save it from the model itself, without a wrapper such as torch.compile's, or rename it.",
        )
    # Last, so that nobody restarts a server with a higher limit for an adapter that would still not fit.
    if max_rank and rank > max_rank:
        enough = next((allowed for allowed in MAX_RANKS if allowed >= rank), None)
        remedy = f"Raise --max-lora-rank to {enough}." if enough else "Merge it into its base model."
        yield f"Its rank is {rank}, and --max-lora-rank is {max_rank}.", remedy


def _bad_effects(
    config: Mapping[str, Any], lengths: Mapping[str, float], base: BaseModel
) -> Iterator[Problem]:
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
    if not shapes or any(
        width == theirs and tokens in (rows, base.setting("vocab_size")) for rows, theirs in shapes
    ):
        return None
    return (
        f"Its {_shown(module)} has {tokens} tokens of width {width}, "
        f"but the model's has {shapes[0][0]} of width {shapes[0][1]}."
    )


def _shown(name: str) -> str:
    return shorten(name.removeprefix("base_model.model."))
