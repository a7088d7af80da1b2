"""Which JSON files vLLM reads, and when. A broken one that it never opens does not stop a local copy."""

import posixpath
import re
from collections.abc import Callable, Collection
from typing import Any

from modelstage.model.plan import Plan

_KNOWN = re.compile(
    r"(|adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_|quantize_|hf_quant_)config\.json"
    r"|(params|tokenizer|tekken|vocab|special_tokens_map|added_tokens|chat_template|modules)\.json"
    r"|sentence_[\w-]+_config\.json|[^/]+/config\.json"
)
_PROCESSOR = ("preprocessor_config", "video_preprocessor_config", "processor_config", "chat_template")
_MULTIMODAL = {"vision_config", "audio_config", "thinker_config", "num_mel_bins"}
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def may_be_read(path: str) -> bool:
    return bool(_KNOWN.fullmatch(path))


def files_read(plan: Plan, load: Callable[[str], Any]) -> set[str]:
    """The files that vLLM opens if they are there. `load` gives a file's value, or None."""
    if plan.kind == "adapter":
        return {"adapter_config.json"}
    mistral = any(path.startswith("consolidated") for path in plan.shards)
    if mistral and any(path == "tekken.json" or path.startswith("tokenizer.model.v") for path in plan.files):
        names = ["tekken"]
    else:
        names = ["tokenizer_config", "tokenizer" if "tokenizer.json" in plan.files else "vocab"]
        if "added_tokens_decoder" not in _object(load("tokenizer_config.json")):
            names += ["special_tokens_map", "added_tokens"]
    if plan.kind == "tokenizer":
        return {f"{name}.json" for name in names}

    main = "params" if mistral and "params.json" in plan.files else "config"
    config = _object(load(f"{main}.json"))
    names += [main, "generation_config", "modules"]
    if config.get("quantization_config") is None:
        names.append("hf_quant_config")
    if config.keys() & _MULTIMODAL:
        names += _PROCESSOR
    return {
        *(f"{name}.json" for name in names),
        *(path for path in plan.files if path.startswith("sentence_")),
        *(_inside(folder, "config.json") for _, folder in _modules(load("modules.json"))),
    }


def missing_code(config: Any, paths: Collection[str]) -> list[str]:
    """The modules that the config's `auto_map` names but the model lacks. Nothing is imported."""
    auto_map = _object(config).get("auto_map")
    targets = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    flat = [item for target in targets for item in (target if isinstance(target, list) else [target])]
    # "org/repo--module.Class" lives in another repository.
    modules = {item.rpartition(".")[0] + ".py" for item in flat if isinstance(item, str) and "--" not in item}
    return sorted(module for module in modules if module not in paths)


def missing_modules(modules: Any, paths: Collection[str]) -> list[str]:
    """The files that a sentence-transformers pipeline needs but lacks. vLLM would skip that step silently."""
    missing = []
    for kind, folder in _modules(modules):
        for names in [("config.json",), _WEIGHTS] if kind == "Dense" else [("config.json",)]:
            if not any(_inside(folder, name) in paths for name in names):
                missing.append(_inside(folder, names[0]))
    return missing


def _modules(modules: Any) -> list[tuple[str, str]]:
    """The kind and folder of each step that has files of its own."""
    steps = map(_object, modules if isinstance(modules, list) else [])
    named = ((str(step.get("type")).rpartition(".")[2], str(step.get("path", ""))) for step in steps)
    return [(kind, folder) for kind, folder in named if kind in ("Pooling", "Dense")]


def _inside(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name))


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
