"""These tests start no engine, so they also run on the official wheel without a GPU: `make test-contract`."""

import importlib

import pytest

from modelstage import stage
from testbed import models
from testbed.engine import engine_environment, on_gpu
from testbed.nvidia import StandInDriver
from tests.contract.probing import probe

collect_ignore = [] if on_gpu() else ["test_cuda_boot.py"]  # The CPU build has no CUDA platform.


@pytest.fixture(scope="session")
def vllm_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm-cache")


@pytest.fixture(scope="session")
def _downloaded():
    """First, because huggingface_hub reads HF_HUB_OFFLINE once, when it is imported."""
    importlib.import_module("huggingface_hub.constants")
    models.llama()


@pytest.fixture(scope="session")
def probed(_downloaded, request, tmp_path_factory):
    """{module's name: (its folder, {key: each rank's outcome})}, from each module's `probe_cases(folder)`.

    They share one probe, because importing vLLM takes far longer than their cases do.
    """
    modules = {
        item.module.__name__: item.module for item in request.session.items if "probed" in item.fixturenames
    }
    folders = {name: tmp_path_factory.mktemp("cases") for name in modules}
    cases = {
        (name, key): case
        for name in modules
        for key, case in modules[name].probe_cases(folders[name]).items()
    }
    outcomes = probe(cases, tmp_path_factory.mktemp("probe"))
    return {
        name: (folders[name], {key: ranks for (module, key), ranks in outcomes.items() if module == name})
        for name in modules
    }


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
