"""A folder that holds something else than a Hugging Face model is refused with what it holds."""

import pytest

from modelstage import ModelstageError, stage
from testbed.checkpoints import checkpoint, inside, shard, small_files, write_files
from tests.fetcher.model.planning import decide, refusal

FOLDERS = {
    "model.Q4_K_M.gguf": "model.Q4_K_M.gguf (a GGUF model",
    "config.json model.onnx": "an ONNX model",
    "config.json onnx/model.onnx": "onnx/ (an ONNX model)",
    "Q4/model.gguf": "Q4/model.gguf (a GGUF model",
    "config.json openvino_model.xml openvino_model.bin": "an OpenVINO model",
    "config.json weights.npz": "an MLX model",
    "llama.nemo": "a NeMo model",
    "context/model.yaml weights/__0_0.distcp": "a NeMo model",
    "config.json rank0.engine": "a TensorRT model",
    "config.json rank0.safetensors": "a TensorRT model",
    "params.json consolidated.00.pth": "Meta's format",
    "config.json pytorch_model.bin training_args.bin": "are pytorch_model.bin (a pickled",
    "latest zero_to_fp32.py global_step9/mp_rank_00_model_states.pt": "a DeepSpeed checkpoint",
    "config.json global_step9/mp_rank_00_model_states.pt": "a DeepSpeed checkpoint",
    ".metadata __0_0.distcp": "a distributed PyTorch checkpoint",
    "latest_checkpointed_iteration.txt iter_0000009/mp_rank_00/model_optim_rng.pt": "a Megatron checkpoint",
    "config.json flax_model.msgpack": "a JAX checkpoint",
    "saved_model.pb variables/variables.index": "a TensorFlow model",
    "model_index.json unet/config.json unet/diffusion_pytorch_model.safetensors": "a diffusers pipeline",
    "pytorch_lora_weights.safetensors": "a diffusers LoRA",
    "my-style-000010.safetensors": "kohya",
    "adapter_config.json adapters.safetensors": "an MLX adapter",
    "adapter_config.json sql/adapter_model.safetensors": "There is sql/adapter_model.safetensors",
    "adapter_model.safetensors": "adapter_config.json is missing",
    "config.json weights/model.safetensors": "in a sub-folder: weights/model.safetensors",
    "model.safetensors hf/config.json": "There is hf/config.json",
    "config.json checkpoint-500/model.safetensors": "saved checkpoint-500/",
    "llama/config.json llama/model.safetensors llama.gguf": "source/llama?",
}


@pytest.mark.parametrize("paths", FOLDERS)
def test_the_refusal_says_what_is_there(tmp_path, dest, paths):
    files = {path: shard(["w"]) if path.endswith(".safetensors") else b"{}" for path in paths.split()}
    with pytest.raises(ModelstageError) as caught:
        stage(write_files(files, tmp_path / "source"), dest)
    assert caught.value.reason.exit_code == 4
    assert FOLDERS[paths] in caught.value.message


def test_weights_that_are_quantized_for_mlx_are_known_by_their_config():
    mlx = {"group_size": 64, "bits": 4}
    files = checkpoint() | small_files(quantization=mlx, quantization_config=mlx)
    assert "for MLX" in refusal("safetensors_required", files)
    gptq = small_files(quantization=mlx, quantization_config=mlx | {"quant_method": "gptq"})
    assert decide(checkpoint() | gptq).kind == "model"


def test_other_formats_beside_a_model_do_not_matter():
    others = {"model.gguf": b"x", "zero_to_fp32.py": b"", "llama.nemo": b"x"}
    assert decide(checkpoint() | others | inside("onnx", {"model.onnx": b"x"})).warnings == []
