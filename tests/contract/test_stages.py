"""Before vLLM starts, we know the stages and the layers that it will put on a node."""

import itertools

import pytest

from modelstage.model.stages import layers_of_stages, loaded_by
from modelstage_vllm.engine.flags import Flags, local_stages
from testbed import models
from testbed.engine import on_gpu

pytestmark = [pytest.mark.contract, pytest.mark.engine]


@pytest.mark.parametrize("partition", [None, "3,4", "1, 5,1", "7,0", "3,3", "a,b", ""])
def test_layers_are_divided_as_vllm_divides_them(partition, monkeypatch):
    from vllm.distributed.utils import get_pp_indices

    if partition is not None:
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
    for layers, size in itertools.product((7, 8, 9, 61), range(2, 8)):
        try:
            theirs = [range(*get_pp_indices(layers, stage, size)) for stage in range(size)]
        except ValueError:
            theirs = None
        assert layers_of_stages(layers, size, partition) == theirs


LINES = [
    "-pp 2 -n 2",
    "-pp 4 -tp 2 -n 2",
    "-pp 2 -tp 4 -n 4",
    "-pp 3 -tp 2 -n 2",
    "-pp 2 -tp 3 -n 3",
    "-tp 2 -n 2",
    "-pp 2 -dp 2 -n 2",
    "-pp 2 -dp 4 -n 2",
    "-pp 2 -dp 2 -n 4",
    "-pp 2 -dp 2 -dpl 1 -n 4",
    "-pp 2",
]
KEYWORDS = {
    "-pp": "pipeline_parallel_size",
    "-tp": "tensor_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-n": "nnodes",
}


def keywords(line):
    words = line.split()
    return {KEYWORDS[flag]: int(value) for flag, value in zip(words[::2], words[1::2], strict=True)}


def probe_cases(_folder):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 12, "hidden_size": 768}
    common = {"model": str(models.llama()), "distributed_executor_backend": "mp", "hf_overrides": heads}
    case = {"layout": {}, "classes": ["LlamaForCausalLM"], "device": None}
    return {
        (line, node): case | {"arguments": common | keywords(line) | {"node_rank": node}}
        for line in LINES
        for node in range(keywords(line).get("nnodes", 1))
    }


@pytest.mark.parametrize("line", [pytest.param(x, marks=[] if on_gpu() else pytest.mark.slow) for x in LINES])
def test_a_node_has_the_stages_of_the_ranks_that_vllm_starts_there(line, probed):
    _, placements = probed[__name__]
    for node in range(keywords(line).get("nnodes", 1)):
        (placement,) = placements[line, node]
        assert "ranks" in placement, placement
        stages = {rank // keywords(line).get("tensor_parallel_size", 1) for rank in placement["ranks"]}
        assert set(local_stages(Flags([*line.split(), "--node-rank", str(node)]))) == stages


def test_vllm_numbers_ranks_stage_by_stage_and_gives_each_node_a_run_of_them():
    import inspect
    import re

    from vllm.distributed import initialize_model_parallel
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    order = r"\s+-1,\s+data_parallel_size,\s+pipeline_model_parallel_size,"
    assert re.search(r"arange\(world_size\)\.reshape\(" + order, inspect.getsource(initialize_model_parallel))
    first = "self.local_world_size * self.parallel_config.node_rank_within_dp"
    assert first in inspect.getsource(MultiprocExecutor._init_executor)


@pytest.mark.parametrize(
    "line",
    ["--distributed-executor-backend ray", "-dp 2 -dpb ray", "-n 2 -r 2", "-n 0", "-dp 2 -dpl 0"],
)
def test_the_stages_are_unknown_where_the_flags_do_not_place_ranks_here(line):
    assert local_stages(Flags(["-pp", "2", *line.split()])) is None


def test_neither_a_towers_layers_nor_a_drafts_count_as_a_stages():
    config = {"num_hidden_layers": 27, "text_config": {"num_hidden_layers": 4}}
    names = [
        "model.language_model.embed_tokens.weight",
        "language_model.model.layers.1.mlp.up_proj.weight",
        "model.language_model.layers.2.mlp.up_proj.weight",
        "model.norm.weight",
        "lm_head.weight",
        "model.layers.4.eh_proj.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "vision_tower.encoder.layers.0.mlp.fc1.weight",
    ]
    assert list(filter(loaded_by(config, 2, [0], None), names)) == names[:2]
    assert list(filter(loaded_by(config, 2, [1], None), names)) == names[2:5]
    tied = config | {"tie_word_embeddings": True}
    assert list(filter(loaded_by(tied, 2, [1], None), names)) == [names[0], *names[2:4]]


@pytest.mark.parametrize("config", [{}, {"n_layer": 4}, {"num_hidden_layers": "4"}, {"num_hidden_layers": 1}])
def test_a_config_that_does_not_count_the_layers_tells_nothing(config):
    assert loaded_by(config, 2, [0], None) is None
