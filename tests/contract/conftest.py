"""These tests start no engine, so they also run on the official wheel without a GPU: `make test-contract`."""

import importlib

import pytest

from modelstage import stage
from testbed import models
from testbed.engine import engine_environment, on_gpu
from testbed.nvidia import StandInDriver

collect_ignore = [] if on_gpu() else ["test_cuda_boot.py"]  # The CPU build has no CUDA platform.


@pytest.fixture(scope="session")
def vllm_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm-cache")


@pytest.fixture(scope="session")
def _downloaded():
    """First, because huggingface_hub reads HF_HUB_OFFLINE once, when it is imported."""
    importlib.import_module("huggingface_hub.constants")
    models.llama()


@pytest.fixture(autouse=True)
def _offline(_downloaded, setenv, vllm_cache):
    setenv(engine_environment() | {"VLLM_CACHE_ROOT": vllm_cache})


@pytest.fixture
def driver(tmp_path):
    return StandInDriver(tmp_path / "driver")


@pytest.fixture
def staged(bucket, setenv, tmp_path):
    """staged(files) uploads and stages a model."""
    setenv(bucket.store.env)
    return lambda files: stage(bucket.upload(files), tmp_path / "staged")
