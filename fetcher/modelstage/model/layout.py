"""The first decision, from names alone: what kind of thing is here, and which files may be its weights."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import EVIDENCE_FILES, check_paths, folders_of
from modelstage.model.shard_names import VARIANT, variants_by_name
from modelstage.model.skip_rules import (
    EXCLUDED,
    TOOL_DATA,
    TRAINING_STATE,
    UNFINISHED,
    Selection,
    download_of,
    filter_listing,
    tool_folder,
)

Kind = Literal["model", "presharded", "adapter", "tokenizer"]
Role = Literal["model", "adapter", "tokenizer"]
"""What a folder is wanted as."""

HF_INDEX = "model.safetensors.index.json"
MISTRAL_INDEX = "consolidated.safetensors.index.json"
_PRESHARDED = re.compile(r"model-(?:rank|pp-(\d+)-tp)-(\d+)-part-\d+\.safetensors")
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|tekken\.json|vocab\.(json|txt)|.*\.(model(\.v\d+)?|tiktoken)"
)
_ADAPTER_WEIGHTS = {"adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"}
_OF_AN_ADAPTER = {"adapter_config.json", *_ADAPTER_WEIGHTS, *EVIDENCE_FILES}
_TENSORRT = re.compile(r"rank\d+\.safetensors")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|ckpt|h5|msgpack|onnx)")

_ORIGINAL = "Upload the Hugging Face model that it was made from."
_CONVERT = "Convert it to Hugging Face safetensors with {}, and upload the result."
_BY_ZERO = _CONVERT.format("zero_to_fp32.py")
_BY_TRAINER = _CONVERT.format("the trainer's export")
_BY_SCRIPT = _CONVERT.format("transformers' script")
_PEFT = "vLLM needs a language model's adapter as PEFT saves it, with adapter_config.json."
# A pattern matches the end of a path. The first that fits decides, so the general ones come last.
_FORMATS = [
    (r"model_index\.json|diffusion_pytorch_model[^/]*", "a diffusers pipeline", "vLLM does not serve those."),
    (r"pytorch_lora_weights\.\w+", "a diffusers LoRA", _PEFT),
    (r"adapters\.(safetensors|npz)", "an MLX adapter", _PEFT),
    (r"[^/]+\.gg[um][fl]|gguf/", "a GGUF model for llama.cpp", _ORIGINAL),
    (r"blobs/sha256-\w{64}", "an Ollama store", _ORIGINAL),
    (r"[^/]+\.(engine|plan|trt)|rank\d+\.safetensors", "a TensorRT model", _ORIGINAL),
    (r"[^/]+\.onnx|onnx/", "an ONNX model", _ORIGINAL),
    (r"openvino_[^/]*\.(xml|bin)|openvino/", "an OpenVINO model", _ORIGINAL),
    (r"[^/]+\.(mlmodel|mlpackage/)|coreml/", "a Core ML model", _ORIGINAL),
    (r"(ndarray|tensor)-cache\.json", "an MLC model", _ORIGINAL),
    (r"weights[^/]*\.npz|mlx/", "an MLX model", _ORIGINAL),
    (r"[^/]+\.nemo|model_config\.yaml|context/model\.yaml", "a NeMo model", _CONVERT.format("NeMo's export")),
    (r"zero_to_fp32\.py|[^/]+_model_states\.pt|global_step\d+/", "a DeepSpeed checkpoint", _BY_ZERO),
    (r"latest_checkpointed_iteration\.txt", "a Megatron checkpoint", _CONVERT.format("Megatron's tools")),
    (r"[^/]+\.distcp|model_world_size_\d+_rank_\d+\.pt", "a distributed PyTorch checkpoint", _BY_TRAINER),
    (r"consolidated\.\d+\.pth|original/", "a model in Meta's format", _BY_SCRIPT),
    (r"[^/]+\.(msgpack|ocdbt)|_CHECKPOINT_METADATA", "a JAX checkpoint", _CONVERT.format("its own tools")),
    (r"[^/]+\.(h5|keras|tflite)|saved_model\.pb", "a TensorFlow model", _CONVERT.format("its own tools")),
    (r"[^/]+\.(bin|pt|pth|ckpt)", "a pickled PyTorch checkpoint", _CONVERT.format("save_pretrained")),
]
UNPACK = "Unpack it, and upload the files themselves: an archive cannot be streamed."
_ARCHIVE = re.compile(r".*\.(tar|tgz|zip|7z|rar|safetensors\.(gz|zst|xz|bz2))(\.[\w.-]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """What the names in a folder say about it."""

    kind: Kind
    files: dict[str, StoredObject]
    """To be staged whole, unless the index turns out to name them as shards."""
    candidates: dict[str, StoredObject]
    """Top-level safetensors of the chosen set."""
    index: str | None
    skipped: dict[str, str]
    selection: Selection = field(default_factory=Selection)
    spare: dict[str, StoredObject] = field(default_factory=dict)
    """Skipped unless the index names them."""

    def without(self, reasons: Mapping[str, str]) -> "Layout":
        """With these files and folders made spare, but for what the user includes."""
        spare, skipped = {}, {}
        for path, stored in self.files.items():
            entry = next((name for name in (*folders_of(path), path) if name in reasons), None)
            if entry and not self.selection.includes(path):
                spare[path], skipped[entry] = stored, reasons[entry]
        files = {path: stored for path, stored in self.files.items() if path not in spare}
        return replace(self, files=files, skipped=self.skipped | skipped, spare=self.spare | spare)

    def with_folders_of(self, paths: Collection[str]) -> "Layout":
        """With each spare folder that holds one of these paths put back."""
        needed = {folder for path in self.spare.keys() & paths for folder in folders_of(path)} | {*paths}
        needed &= self.skipped.keys()
        back = {path: s for path, s in self.spare.items() if needed & {path, *folders_of(path)}}
        check_paths(self.files.keys() | back.keys() if back else set())
        skipped = {path: why for path, why in self.skipped.items() if path not in needed}
        return replace(self, files=self.files | back, skipped=skipped)


def rank_of(path: str) -> tuple[int, int] | None:
    """The pipeline stage and tensor-parallel rank that a pre-sharded file is for."""
    match = _PRESHARDED.fullmatch(path)
    return (int(match[1] or 0), int(match[2])) if match else None


def has_tokenizer(paths: Iterable[str]) -> bool:
    return any(_TOKENIZER.fullmatch(path) for path in paths)


def holds_weights(path: str) -> bool:
    return path.endswith((".safetensors", ".bin", ".pt", ".pth", ".pkl"))


def is_weights(name: str) -> bool:
    """Whether a folder with this entry holds a model, sound or not, or is a Hugging Face cache."""
    return name in (HF_INDEX, "snapshots") or bool(_WEIGHTS.fullmatch(name))


def not_part_of(kind: Kind, paths: Collection[str]) -> set[str]:
    """Of a whole model's files, those that its tokenizer or the adapter beside it does without."""
    if kind == "tokenizer":
        return set(filter(holds_weights, paths))
    if kind == "adapter" and "adapter_config.json" in paths and _is_a_model(paths):
        return set(paths) - _OF_AN_ADAPTER
    return set()


def _is_a_model(paths: Collection[str]) -> bool:
    return ("config.json" in paths or "params.json" in paths) and any(map(_is_top_shard, paths))


def _is_top_shard(path: str) -> bool:
    return path.endswith(".safetensors") and "/" not in path and not path.startswith("adapter_model")


def choose_layout(listing: Listing, selection: Selection, role: Role = "model") -> Layout | None:
    """None if nothing of the kind is in the folder itself."""
    kept, skipped = filter_listing(listing, selection)
    if role == "adapter" and (merged := not_part_of(role, kept)):
        # Again, since the merged model's safetensors would make a pickled adapter look like a copy.
        own = {path: stored for path, stored in listing.objects.items() if path in _OF_AN_ADAPTER}
        kept = filter_listing(Listing(own), selection)[0]
        skipped = {path: why for path, why in skipped.items() if path not in kept}
        skipped |= dict.fromkeys(sorted(merged), "not part of the adapter")
    top = {path for path in kept if "/" not in path}
    weights = set(filter(_is_top_shard, top))
    kind: Kind
    index = None
    dropped: dict[str, str] = {}
    if role == "tokenizer":
        if not has_tokenizer(top):
            return None
        unneeded = sorted(not_part_of(role, kept))
        kind, weights, dropped = "tokenizer", set(), dict.fromkeys(unneeded, "not part of the tokenizer")
    elif "adapter_config.json" in top and not _is_a_model(top):
        if not top & _ADAPTER_WEIGHTS:
            raise _missing("adapter_model.safetensors", listing, skipped)
        kind, weights = "adapter", set()
    elif weights or top & {HF_INDEX, MISTRAL_INDEX}:
        kind, weights, index, dropped = _choose_set(weights, top, selection, listing, skipped)
    elif "adapter_model.safetensors" in top:
        raise _missing("adapter_config.json", listing, skipped)
    else:
        _refuse_weightless(listing, top, skipped)
        return None

    files = {path: listing.objects[path] for path in kept if path not in weights and path not in dropped}
    candidates = {path: listing.objects[path] for path in sorted(weights)}
    layout = Layout(kind, files, candidates, index, skipped | dropped, selection).without(
        dict.fromkeys(variants_by_name(files), VARIANT)
        | dict.fromkeys(filter(download_of, files), UNFINISHED)
        | dict.fromkeys(filter(None, map(tool_folder, files)), TOOL_DATA)
    )
    check_paths(layout.files.keys() | weights)
    return layout


def _choose_set(
    weights: set[str], top: set[str], selection: Selection, listing: Listing, skipped: dict[str, str]
) -> tuple[Kind, set[str], str | None, dict[str, str]]:
    consolidated = {path for path in weights if path.startswith("consolidated")}
    presharded = {path for path in weights if rank_of(path)}
    ordinary = weights - consolidated - presharded
    has_mistral = bool(consolidated) or MISTRAL_INDEX in top
    if selection.weights == "auto":  # As vLLM chooses on a complete local copy.
        mistral = has_mistral and ("params.json" in top or not (ordinary or presharded))
    else:
        mistral = selection.weights == "mistral"
        if not (has_mistral if mistral else ordinary or presharded or HF_INDEX in top):
            raise ModelstageError(
                Reason.SHARD_MISSING,
                f"--weights is {selection.weights}, but the only shards are {abbreviate(sorted(weights))}.",
                "Leave --weights at auto.",
            )

    if "config.json" not in top and not (mistral and "params.json" in top):
        raise _missing("params.json" if mistral else "config.json", listing, skipped)
    if all(map(_TENSORRT.fullmatch, weights)) and not top & {HF_INDEX, MISTRAL_INDEX}:
        _refuse_other_format(weights)
    kind: Kind = "model"
    if mistral:
        chosen, index, unused = consolidated, MISTRAL_INDEX, {HF_INDEX}
    elif presharded and not any(path.startswith("model") for path in ordinary):
        # Saving a sharded state copies the original's index along, though not its shards.
        kind, chosen, index, unused = "presharded", presharded, "", {HF_INDEX, MISTRAL_INDEX}
        weights = weights - ordinary
    else:
        chosen, index, unused = ordinary, HF_INDEX, {MISTRAL_INDEX, *(["params.json"] if has_mistral else [])}
    others = sorted((weights - chosen) | (unused & top))
    dropped = dict.fromkeys(others, "belongs to the other set of weights")
    if selection.ignore_index and index in top:
        dropped[index] = "--ignore-index"
    return kind, chosen, index if index in top and index not in dropped else None, dropped


def _refuse_weightless(listing: Listing, top: set[str], skipped: dict[str, str]) -> None:
    names = [path for path in listing.objects if "/" not in path and skipped.get(path) != TRAINING_STATE]
    shards = [path for path in names if path.endswith(".safetensors")]
    if excluded := [path for path in shards if skipped.get(path) == EXCLUDED]:
        raise ModelstageError(
            Reason.SHARD_MISSING,
            f"Every shard is excluded: {abbreviate(excluded)}.",
            "Shards are streamed, never downloaded, so leave them out of --exclude and KServe's patterns.",
        )
    has_config = bool(top & {"config.json", "params.json"})
    visible = _visible(listing, skipped)
    shards = [path for path in visible if path.endswith(".safetensors")]
    deeper = shards and any(path.endswith("/config.json") for path in visible)
    saves = [path for path in listing.skipped_folders if path.startswith("checkpoint-")]
    # Beside a config, these are the model's weights and what is deeper is only a part, such as 2_Dense.
    if has_config or not (deeper or saves) or "model_index.json" in top:
        _refuse_other_format(names)
    if has_config and not deeper:
        problem, remedy = "There is a config, but no .safetensors file beside it.", "Upload the weights."
        if below := [path for path in shards if path not in skipped]:
            remedy = f"They are in a sub-folder: {abbreviate(below, 3)}. Move them beside the config."
        elif archives := list(filter(is_archive, names)):
            remedy = f"The weights may be in {abbreviate(archives)}. {UNPACK}"
        elif saves:
            remedy = f"A trainer has saved {abbreviate(saves)} here. Name one of those folders."
        else:
            _refuse_other_format(visible)
        raise ModelstageError(Reason.SHARD_MISSING, problem, remedy)


def _visible(listing: Listing, skipped: Mapping[str, str]) -> list[str]:
    files = (path for path in listing.objects if skipped.get(path) != TRAINING_STATE)
    return [path for path in (*files, *listing.folders) if not tool_folder(path)]


def _refuse_other_format(paths: Collection[str]) -> None:
    if found := other_format(paths):
        problem = f"The only weights are {found[0]}, and streaming needs Hugging Face safetensors."
        raise ModelstageError(Reason.SAFETENSORS_REQUIRED, problem, found[1])


def _missing(path: str, listing: Listing, skipped: dict[str, str]) -> ModelstageError:
    problem, remedy = f"{path} is missing.", "Upload it beside the other files."
    paths = _visible(listing, skipped)
    weights = [name for name in paths if name.endswith(".safetensors") and "/" not in name]
    if path in skipped:
        problem, remedy = f"{path} is needed but {skipped[path]}.", "Let it be staged."
    elif found := other_format(weights or paths) or other_format({"model_index.json"} & {*paths}):
        problem, remedy = f"{problem} The folder holds {found[0]}.", found[1]
    elif below := [name for name in paths if name.endswith(f"/{path}")]:
        remedy = f"There is {abbreviate(below, 3)}. Name its folder, or move it beside the other files."
    elif weights and not any(name.startswith(("model", "consolidated", "adapter_model")) for name in weights):
        problem += f" The folder holds {abbreviate(weights, 3)}, perhaps a LoRA from kohya or ComfyUI."
        remedy = "vLLM needs a model as transformers saves it, or an adapter as PEFT does."
    return ModelstageError(Reason.FILE_MISSING, problem, remedy, path=path)


def is_archive(path: str) -> bool:
    return bool(_ARCHIVE.fullmatch(path))


def other_format(paths: Collection[str]) -> tuple[str, str] | None:
    """What these are, as in "x.onnx (an ONNX model)", and what to do. A folder's path ends in a slash."""
    for pattern, name, remedy in _FORMATS:
        if found := sorted(filter(re.compile(rf"(^|/)({pattern})$", re.IGNORECASE).search, paths)):
            return f"{abbreviate(found, 3)} ({name})", remedy
    return None
