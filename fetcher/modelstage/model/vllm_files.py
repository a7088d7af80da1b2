"""Which files vLLM reads, and when. A broken one that it never opens does not stop a local copy."""

import posixpath
import re
from collections.abc import Callable, Collection
from typing import Any

from modelstage.model import text_files
from modelstage.model.plan import Plan
from modelstage.model.stages import TEXT_CONFIGS

_KNOWN = re.compile(
    r"(|adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_|quantize_|hf_quant_)config\.json"
    r"|(params|tokenizer|tekken|vocab|special_tokens_map|added_tokens|chat_template|modules)\.json"
    r"|sentence_[\w-]+_config\.json|[^/]+/config\.json"
)
_PROCESSOR = ("preprocessor_config", "video_preprocessor_config", "processor_config", "chat_template")
_MULTIMODAL = {"vision_config", "audio_config", "thinker_config", "num_mel_bins"}
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CONFIG_MEMBERS = {
    *("auto_map", "added_tokens_decoder", "quantization", "quantization_config"),
    *("num_hidden_layers", "num_nextn_predict_layers", *TEXT_CONFIGS, *_MULTIMODAL),
}
"""All that is asked of any config."""
CONFIGS_WITH_CODE = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def may_be_read(path: str) -> bool:
    return bool(_KNOWN.fullmatch(path))


def has_mistral_tokenizer(paths: Collection[str]) -> bool:
    """Whether vLLM chooses it for a folder of these files."""
    return any(path.startswith("consolidated") for path in paths) and any(
        path == "tekken.json" or path.startswith("tokenizer.model.v") for path in paths
    )


def files_read(plan: Plan, load: Callable[[str], Any]) -> set[str]:
    """The files that vLLM opens if they are there. `load` gives a file's value, or None."""
    if plan.kind == "adapter":
        return {"adapter_config.json"}
    mistral = any(path.startswith("consolidated") for path in plan.shards)
    if has_mistral_tokenizer(plan.objects):
        names = ["tekken"]
        texts = {path for path in plan.files if path.startswith("tokenizer.model.v")}
    else:
        names = ["tokenizer_config", "tokenizer" if "tokenizer.json" in plan.files else "vocab"]
        if "added_tokens_decoder" not in _object(load("tokenizer_config.json")):
            names += ["special_tokens_map", "added_tokens"]
        texts = set(filter(text_files.is_template, plan.files))
        if "tokenizer.json" not in plan.files:
            texts.update(filter(text_files.is_standard_vocabulary, plan.files))
    if plan.kind == "tokenizer":
        return texts | {f"{name}.json" for name in names}

    main = "params" if mistral and "params.json" in plan.files else "config"
    config = _object(load(f"{main}.json"))
    names += [main, "generation_config", "modules"]
    if config.get("quantization_config") is None:
        names.append("hf_quant_config")
    if config.keys() & _MULTIMODAL:
        names += _PROCESSOR
    return {
        *texts,
        *(f"{name}.json" for name in names),
        *(path for path in plan.files if path.startswith("sentence_")),
        *(_inside(folder, "config.json") for _, folder in _modules(load("modules.json"))),
    }


def code_named(config: Any, classes: str = "") -> set[str]:
    """The modules that the config's `auto_map` names, for the classes that match. Nothing is imported."""
    auto_map = _object(config).get("auto_map")
    by_class = auto_map if isinstance(auto_map, dict) else {"AutoTokenizer": auto_map}
    targets = [target for name, target in by_class.items() if re.match(classes, name)]
    flat = [item for target in targets for item in (target if isinstance(target, list) else [target])]
    # "org/repo--module.Class" lives in another repository.
    return {item.rpartition(".")[0] + ".py" for item in flat if isinstance(item, str) and "--" not in item}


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
