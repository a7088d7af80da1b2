"""When vLLM may be handed tensors in GPU memory."""

import inspect
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.contract


def why(device="cpu", sleeps=False):
    from modelstage_vllm.loader.device import why_on_the_host

    model = torch.nn.Linear(2, 2, device=device)
    return why_on_the_host(model, SimpleNamespace(enable_cumem_allocator=sleeps))


def test_only_a_vllm_that_loads_with_a_split_size_above_20_gets_them():
    from vllm.v1.worker.gpu_worker import Worker

    source = inspect.getsource(Worker.load_model)
    assert ("max_split_size_mb=20)" in source) != ("max_split_size_mb=_MAX_SPLIT_SIZE_MB)" in source)
    assert (why() is None) == ("_MAX_SPLIT_SIZE_MB" in source)


def test_sleep_mode_and_layers_that_are_built_late_get_none():
    from vllm.config import ModelConfig

    assert ModelConfig.enable_cumem_allocator is False
    assert None not in (why(sleeps=True), why(device="meta"))


def test_on_cuda_half_of_the_free_memory_is_for_our_tensors_and_other_platforms_get_none(monkeypatch):
    from modelstage.streaming.tensors import Destination
    from modelstage_vllm.loader import device

    model = SimpleNamespace(parameters=lambda: [SimpleNamespace(is_cuda=True, is_meta=False)])
    config = SimpleNamespace(enable_cumem_allocator=False)
    assert device.destination_for(model, config) is None
    monkeypatch.setattr(device, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10, 80))
    expected = None if why() else Destination(torch.device("cuda:3"), most_bytes=5)
    assert device.destination_for(model, config) == expected
