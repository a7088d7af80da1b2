"""Small seeded model layouts as {path: bytes}, to be edited and uploaded. No engine can run them.

files = checkpoint(shards=3)
del files[shard_names(files)[1]]  # now a shard is missing
uri = bucket.upload(files)

assert hash_tensors(stream_model(staged)) == tensor_hashes(files)
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

Files = dict[str, bytes]
INDEX = "model.safetensors.index.json"


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def shard_name(number: int, count: int) -> str:
    """The Hugging Face name of shard `number`, counted from 1."""
    return f"model-{number:05}-of-{count:05}.safetensors"


def shard(names: Iterable[str], *, tensor_bytes: int = 1024, seed: int | list[int] = 0) -> bytes:
    """A safetensors file, written by the library, with a random float32 vector under each name."""
    rng = np.random.default_rng(seed)
    tensors = {name: rng.random(tensor_bytes // 4, dtype=np.float32) for name in names}
    return safetensors.numpy.save(tensors, metadata={"format": "pt"})


def small_files(**config: object) -> Files:
    """config.json, with `config` merged in, and a generation config and a tokenizer."""
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float32"}
    vocabulary = {"type": "WordLevel", "vocab": {"<unk>": 0, "</s>": 1, "hello": 2}, "unk_token": "<unk>"}
    return {
        "config.json": to_json(llama | config),
        "generation_config.json": to_json({"eos_token_id": 1}),
        "tokenizer.json": to_json({"version": "1.0", "added_tokens": [], "model": vocabulary}),
        "tokenizer_config.json": to_json({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}),
    }


def checkpoint(
    *,
    shards: int = 3,
    tensors_per_shard: int = 4,
    tensor_bytes: int = 1024,
    seed: int = 0,
    index: bool = True,
) -> Files:
    """A whole model. Another `seed` gives other weights under the same names and sizes.

    One shard without an index is called model.safetensors.
    """
    files, weight_map = small_files(), {}
    for number in range(shards):
        path = shard_name(number + 1, shards) if index or shards > 1 else "model.safetensors"
        layers = range(number * tensors_per_shard, (number + 1) * tensors_per_shard)
        names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in layers]
        files[path] = shard(names, tensor_bytes=tensor_bytes, seed=[seed, number])
        weight_map |= dict.fromkeys(names, path)
    if index:
        metadata = {"total_size": len(weight_map) * tensor_bytes}
        files[INDEX] = to_json({"metadata": metadata, "weight_map": weight_map})
    return files


def inside(folder: str, files: Mapping[str, bytes]) -> Files:
    return {f"{folder}/{path}": data for path, data in files.items()}


def shard_names(files: Mapping[str, bytes]) -> list[str]:
    """The safetensors files at the top level, sorted."""
    return sorted(path for path in files if path.endswith(".safetensors") and "/" not in path)


def header_of(content: bytes) -> bytes:
    """A shard's 8-byte length and JSON: what is staged of it."""
    return content[: 8 + int.from_bytes(content[:8], "little")]


def tensor_hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    """The SHA-256 of each tensor in the top-level shards, by name, as the safetensors library reads them."""
    return {
        name: hashlib.sha256(tensor["data"]).hexdigest()
        for path in shard_names(files)
        for name, tensor in safetensors.deserialize(files[path])
    }


def hash_tensors(tensors: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """The same for a stream of (name, torch tensor). A name that comes twice is an error."""
    import torch  # The caller has imported it already; this module's other users need not.

    hashes = {}
    for name, tensor in tensors:
        if name in hashes:
            raise AssertionError(f"{name} was delivered twice")
        hashes[name] = hashlib.sha256(tensor.cpu().reshape(-1).view(torch.uint8).numpy()).hexdigest()
    return hashes


def read_files(directory: Path) -> Files:
    """Everything under `directory`, by relative path."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def write_hub_cache(files: Mapping[str, bytes], directory: Path, commit: str = "0a1b2c") -> Path:
    """As huggingface_hub lays a repository out: a snapshot of links to blobs. `main` points to it."""
    for path, data in files.items():
        blob, link = f"blobs/{hashlib.sha256(data).hexdigest()}", directory / "snapshots" / commit / path
        write_files({blob: data}, directory)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("../" * (2 + path.count("/")) + blob)
    return write_files({"refs/main": commit.encode()}, directory)


def write_files(files: Mapping[str, bytes], directory: Path) -> Path:
    for path, content in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
    return directory
