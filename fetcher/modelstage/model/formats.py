"""Other tools' models and adapters, known by their names, so that a refusal can say what is there."""

import re
from collections.abc import Collection

from modelstage.errors import abbreviate

_ORIGINAL = "Upload the Hugging Face model that it was made from."
_CONVERT = "Convert it to Hugging Face safetensors with {}, and upload the result."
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
    (
        r"zero_to_fp32\.py|[^/]+_model_states\.pt|global_step\d+/",
        "a DeepSpeed checkpoint",
        _CONVERT.format("zero_to_fp32.py"),
    ),
    (r"latest_checkpointed_iteration\.txt", "a Megatron checkpoint", _CONVERT.format("Megatron's tools")),
    (
        r"[^/]+\.distcp|model_world_size_\d+_rank_\d+\.pt",
        "a distributed PyTorch checkpoint",
        _CONVERT.format("the trainer's export"),
    ),
    (
        r"consolidated\.\d+\.pth|original/",
        "a model in Meta's format",
        _CONVERT.format("transformers' script"),
    ),
    (r"[^/]+\.(msgpack|ocdbt)|_CHECKPOINT_METADATA", "a JAX checkpoint", _CONVERT.format("its own tools")),
    (r"[^/]+\.(h5|keras|tflite)|saved_model\.pb", "a TensorFlow model", _CONVERT.format("its own tools")),
    (r"[^/]+\.(bin|pt|pth|ckpt)", "a pickled PyTorch checkpoint", _CONVERT.format("save_pretrained")),
]


def other_format(paths: Collection[str]) -> tuple[str, str] | None:
    """What these are, as in "x.onnx (an ONNX model)", and what to do. A folder's path ends in a slash."""
    for pattern, name, remedy in _FORMATS:
        if found := sorted(filter(re.compile(rf"(^|/)({pattern})$", re.IGNORECASE).search, paths)):
            return f"{abbreviate(found, 3)} ({name})", remedy
    return None
