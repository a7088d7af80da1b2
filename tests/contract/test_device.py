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
