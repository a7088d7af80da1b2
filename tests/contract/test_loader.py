"""What the load format assumes about vLLM's classes."""

import dataclasses
import inspect
import json
import os
import types

import pytest

from modelstage import ModelstageError
from testbed import models
from testbed.checkpoints import read_files, shard_names, to_json

# vLLM is imported late, so that collecting the other tests does not pay for it.
pytestmark = [pytest.mark.contract, pytest.mark.engine]


def loader(**extra):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return get_model_loader(LoadConfig(load_format="modelstage", model_loader_extra_config=extra))


def model_config(path):
    from vllm.config import ModelConfig

    return ModelConfig(model=str(path), max_model_len=64)


def local_tensors():
    from safetensors.torch import load

    files = read_files(models.llama())
    return {name: tensor for path in shard_names(files) for name, tensor in load(files[path]).items()}


def test_the_entry_point_registers_a_streaming_loader_with_the_stock_options():
    from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader

    ours = loader(concurrency=3, memory_limit=1000, distributed=True)
    assert isinstance(ours, RunaiModelStreamerLoader)
    assert type(ours) is not RunaiModelStreamerLoader
    assert (os.environ["RUNAI_STREAMER_CONCURRENCY"], os.environ["RUNAI_STREAMER_MEMORY_LIMIT"]) == (
        "3",
        "1000",
    )


def test_headers_alone_tell_vllm_the_dtype_and_an_untied_head(staged):
    import torch

    files = read_files(models.llama(claims_tied=True))
    config = {k: v for k, v in json.loads(files["config.json"]).items() if k not in ("dtype", "torch_dtype")}
    found = model_config(staged(files | {"config.json": to_json(config)}).path)
    found.maybe_untie_word_embeddings()
    assert found.dtype == torch.bfloat16
    assert found.word_embeddings_untied_by_checkpoint
    assert not found.hf_config.tie_word_embeddings


def test_the_model_gets_every_tensor_and_a_reload_does_too(staged):
    import torch

    class Model(torch.nn.Module):
        def load_weights(self, weights):
            self.received = dict(weights)
            return set(self.received)

    config, model, expected = model_config(staged(models.llama()).path), Model(), local_tensors()
    loader().load_weights(model, config)
    for received in (model.received, dict(loader().get_all_weights(config, model))):
        assert received.keys() == expected.keys()
        assert all(torch.equal(received[name], tensor) for name, tensor in expected.items())


def test_vllms_own_check_finds_a_parameter_that_nothing_filled(staged):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.forgotten = torch.nn.Parameter(torch.zeros(1))

        def load_weights(self, weights):
            return {name for name, _ in weights}

    config = model_config(staged(models.llama()).path)
    with pytest.raises(ModelstageError, match=r"weights_incomplete.*forgotten"):
        loader().load_weights(Model(), config)
    loader(enable_weights_track=False).load_weights(Model(), config)


@pytest.mark.parametrize(("last", "missing"), [(12, []), (256, ["part 2"])])
def test_a_small_last_part_of_a_fused_layer_may_be_padding(last, missing):
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    from modelstage_vllm.loader.completeness import Slot

    assert "self.output_partition_sizes = " in inspect.getsource(ColumnParallelLinear.__init__)
    on_eight_ranks = types.SimpleNamespace(
        output_sizes=[2560, 32, 8 * last], output_partition_sizes=[320, 4, last]
    )
    assert Slot(["weight"], on_eight_ranks, None, {(0, None), (1, None)}).missing_parts() == missing


def test_a_stage_reads_no_layer_that_it_lacks_under_its_mapped_name(staged):
    import torch
    from vllm.model_executor.models.utils import PPMissingLayer, WeightsMapper

    model = torch.nn.Module()
    model.blocks = torch.nn.ModuleList([PPMissingLayer(), torch.nn.Module()])
    model.hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix={"model.layers.": "blocks."})
    model.is_unused_checkpoint_weight = lambda name: name == "lm_head.weight"
    names = dict(loader().get_all_weights(model_config(staged(models.llama()).path), model)).keys()
    assert names == {name for name in local_tensors() if not name.startswith(("model.layers.0.", "lm_head"))}


def test_an_untested_vllm_gets_every_tensor(staged, monkeypatch):
    import torch

    from modelstage_vllm import compat

    class Model(torch.nn.Module):
        def is_unused_checkpoint_weight(self, name):
            return True

        def load_weights(self, weights):
            self.received = dict(weights)

    monkeypatch.setattr(compat, "is_tested", lambda: False)
    config, model = model_config(staged(models.llama()).path), Model()
    loader().load_weights(model, config)
    assert (
        model.received.keys()
        == dict(loader().get_all_weights(config, model)).keys()
        == local_tensors().keys()
    )


def test_secondary_weights_come_as_the_default_loader_gives_them(staged):
    import io

    import torch
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    torch.save({"weight": torch.ones(2)}, pickled := io.BytesIO())
    path = staged(read_files(models.llama()) | {"head.pt": pickled.getvalue()}).path
    source = DefaultModelLoader.Source(str(path), None, prefix="head.", allow_patterns_overrides=["head.pt"])
    model = torch.nn.Module()
    model.secondary_weights = [source]
    assert dict(loader().get_all_weights(model_config(path), model))["head.weight"].tolist() == [1, 1]


def test_a_model_can_build_a_default_loader_from_the_engines_config(staged):
    import torch
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    config = LoadConfig(load_format="modelstage", model_loader_extra_config={"modelstage": {}})

    class Model(torch.nn.Module):
        def load_weights(self, weights):
            DefaultModelLoader(config)

    type(loader())(config).load_weights(Model(), model_config(staged(models.llama()).path))
    assert config.model_loader_extra_config == {"modelstage": {}}


def test_the_sharded_loader_reads_through_the_method_that_we_replace():
    from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

    assert list(inspect.signature(ShardedStateLoader.iterate_over_files).parameters) == ["self", "paths"]
    assert "self.iterate_over_files(" in inspect.getsource(ShardedStateLoader.load_weights)


def test_the_configs_have_what_ranks_and_drafts_are_told_apart_by():
    from vllm.config import ParallelConfig, SpeculativeConfig
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    def names(config):
        properties = {n for n, v in vars(config).items() if isinstance(v, property | types.FunctionType)}
        return properties | {field.name for field in dataclasses.fields(config)}

    assert {"data_parallel_index", "world_size", "local_world_size", "enable_elastic_ep"} <= names(
        ParallelConfig
    )
    assert {"draft_model_config", "target_model_config"} <= names(SpeculativeConfig)
    assert list(inspect.signature(BaseModelLoader.load_model).parameters)[1:3] == [
        "vllm_config",
        "model_config",
    ]
