"""A real engine answers as from a local copy with experts, and in each quantized format that a CPU runs."""

import json
import os
import sys

import pytest

from testbed import models
from testbed.architectures import saved
from testbed.checkpoints import INDEX, read_files, shard_names
from testbed.process import run
from tests.end_to_end.pairs import agreed, pair

pytestmark = pytest.mark.engine

WORDS = {"vocab_size": models.SMOLLM2_VOCABULARY}
TORCHAO = {"PYTHONPATH": os.pathsep.join(filter(None, [f"{sys.prefix}/torchao", os.getenv("PYTHONPATH")]))}
SAVE_WITH_TORCHAO = """
import sys, torchao.quantization as ao, transformers
source, target = sys.argv[1:]
method = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig(version=2))
model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=method)
model.save_pretrained(target, max_shard_size="200KB")
transformers.AutoTokenizer.from_pretrained(source).save_pretrained(target)
"""


def test_a_mixture_of_experts(places_of, run_jobs):
    places = places_of("experts", saved("Qwen3MoeForCausalLM", **WORDS))
    assert len(set(agreed(run_jobs(pair("experts", places, do="generate")), "experts"))) > 5


@pytest.mark.slow
def test_torchao(places_of, run_jobs, tmp_path):
    saving = run(
        [sys.executable, "-c", SAVE_WITH_TORCHAO, models.llama(), tmp_path], env=TORCHAO, timeout=300
    )
    assert saving.code == 0, saving
    files = read_files(tmp_path)
    assert len(shard_names(files)) > 2
    assert "model.layers.0.mlp.up_proj._weight_scale" in json.loads(files[INDEX])["weight_map"]
    results = run_jobs(pair("torchao", places_of("torchao", tmp_path), do="generate"), **TORCHAO)
    assert len(set(agreed(results, "torchao"))) > 5


@pytest.mark.slow
def test_the_other_quantized_formats(places_of, run_jobs, tmp_path):
    import torch

    from testbed.quantized import FORMATS, quantized

    # vLLM's CPU build has these kernels only for some processors.
    has_kernel = dict.fromkeys(["gptq", "awq", "w4a16"], torch.cpu._is_avx512_supported())
    has_kernel["fp8"] = torch.cpu._is_amx_tile_supported()
    names = [name for name in FORMATS if has_kernel.get(name, True)]
    source, jobs = saved("Qwen3ForCausalLM", **WORDS, tie_word_embeddings=False), {}
    for name in names:
        jobs |= pair(name, places_of(name, quantized(source, tmp_path / name, name)), do="generate")
    results = run_jobs(jobs)
    assert all(len(set(agreed(results, name))) > 5 for name in names)
