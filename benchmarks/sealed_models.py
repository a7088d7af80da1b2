"""Models with a digest list, for the folder store. They are built on first use, and kept under FOLDER.

This module needs neither torch nor the safetensors library, and only `runnable` needs the Hub.
"""

import hashlib
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import blake3
import numpy as np

from benchmarks.checks import read_header, succeeded
from modelstage.integrity.digest_list import ListedFile, encode_list, parse_list
from modelstage.model.paths import DIGEST_LIST
from testbed.folder_store import HEAD
from testbed.process import TOOLS, run

Shapes = Mapping[str, tuple[int, ...]]

FOLDER = TOOLS / "models" / "sealed"
LAYERS = 4
VOCABULARY = 8192
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LLAMA_70B = dict(zip(SIZES, (8192, 28672, 64, 8), strict=True))
TINY = dict(zip(SIZES, (512, 1024, 8, 2), strict=True))
# Headers are padded to a multiple of this, so that one with longer names can take another's place.
HEADER_BLOCK = 4096


def layers(small: bool) -> Path:
    """Four layers of Llama-70B in bfloat16, one in each shard: 6.8 GB."""

    def build(folder: Path) -> None:
        for number in range(LAYERS):
            _write_shard(folder / _shard(number, LAYERS), _layer(number, small), number)
        seal(folder)

    return _cached("layers", small, build)


def tenfold(small: bool) -> Path:
    """Forty layers: links to the four, which only the folder store serves with their own headers."""
    source = layers(small)

    def build(folder: Path) -> None:
        listed, count = parse_list((source / DIGEST_LIST).read_bytes()), 10 * LAYERS

        def link(number: int) -> tuple[str, ListedFile]:
            name, original = _shard(number, count), _shard(number % LAYERS, LAYERS)
            os.link(source / original, folder / name)
            (folder / f"{name}{HEAD}").write_bytes(header := _header(_layer(number, small)))
            with (folder / name).open("rb") as file:
                file.seek(len(header))
                whole = hashlib.file_digest(file, lambda: hashlib.sha256(header)).hexdigest()
            old, first = listed[original], blake3.blake3(header).hexdigest()
            return name, ListedFile(old.size, whole, old.part_sizes, first + old.part_digests[len(first) :])

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            files = dict(pool.map(link, range(count)))
        for path in _describe(folder):
            files[path.name] = ListedFile(path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
        (folder / DIGEST_LIST).write_bytes(encode_list(files))

    return _cached("tenfold", small, build)


def many_tensors(small: bool) -> Path:
    """100,000 tensors of 8 KiB."""

    def build(folder: Path) -> None:
        for number in range(10):
            experts = range(100 if small else 10_000)
            shapes = {f"model.layers.{number}.mlp.experts.{n}.up_proj.weight": (64, 64) for n in experts}
            _write_shard(folder / _shard(number, 10), shapes, number)
        seal(folder)

    return _cached("many", small, build)


def runnable(small: bool) -> Path:
    """Links to the four layers, with an embedding, a head and a tokenizer, so that an engine can run them."""
    from testbed import models

    source, size = layers(small), TINY if small else LLAMA_70B

    def build(folder: Path) -> None:
        for path in models.llama().glob("tokenizer*.json"):
            shutil.copy(path, folder)
        for number in range(LAYERS):
            os.link(source / _shard(number, LAYERS), folder / _shard(number, LAYERS + 1))
        shapes = dict.fromkeys(
            ["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, size["hidden_size"])
        )
        shapes["model.norm.weight"] = (size["hidden_size"],)
        _write_shard(folder / _shard(LAYERS, LAYERS + 1), shapes, LAYERS)
        seal(folder, **size, num_hidden_layers=LAYERS, vocab_size=VOCABULARY, tie_word_embeddings=False)

    return _cached("runnable", small, build)


def seal(folder: Path, **config: object) -> None:
    """Make a sealed model of a folder of shards."""
    _describe(folder, **config)
    succeeded(run([sys.executable, "-m", "modelstage", "seal", folder], timeout=900))


def _describe(folder: Path, **config: object) -> list[Path]:
    headers = {path.name: read_header(path)[1] for path in sorted(folder.glob("*.safetensors"))}
    total = sum(max(entry["data_offsets"][1] for entry in header.values()) for header in headers.values())
    weight_map = {name: shard for shard, header in headers.items() for name in header}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}
    files = {
        folder / "config.json": llama | config,
        folder / "model.safetensors.index.json": {
            "metadata": {"total_size": total},
            "weight_map": weight_map,
        },
    }
    for path, content in files.items():
        path.write_text(json.dumps(content))
    return list(files)


def _cached(name: str, small: bool, build: Callable[[Path], None]) -> Path:
    folder = FOLDER / f"{name}{'-small' if small else ''}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(folder)
    return folder


def _shard(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors"


def _layer(number: int, small: bool) -> Shapes:
    hidden, inner, heads, key_heads = (TINY if small else LLAMA_70B).values()
    keys = hidden // heads * key_heads
    shapes = {
        "input_layernorm": (hidden,),
        "mlp.down_proj": (hidden, inner),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "post_attention_layernorm": (hidden,),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.v_proj": (keys, hidden),
    }
    return {f"model.layers.{number}.{name}.weight": shape for name, shape in shapes.items()}


def _header(shapes: Shapes) -> bytes:
    entries, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % HEADER_BLOCK)
    return len(text).to_bytes(8, "little") + text


def _write_shard(path: Path, shapes: Shapes, seed: int) -> None:
    """Signs and mantissas are random. The exponent is such that each matrix keeps its input's scale."""
    random = np.random.SFC64(seed)
    with path.open("wb") as file:
        file.write(_header(shapes))
        for shape in shapes.values():
            exponent = 127 - (round(math.log2(1.5 * shape[1] ** 0.5)) if len(shape) > 1 else 1)
            for left in range(math.prod(shape), 0, -(block := 1 << 20)):
                bits = random.random_raw(min(left, block) // 4).view(np.uint16)
                file.write(bits & 0x807F | exponent << 7)
