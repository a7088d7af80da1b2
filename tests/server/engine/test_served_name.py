from types import SimpleNamespace

import pytest

from modelstage_vllm.engine.model_checks import default_name

VERSIONS = (
    "v1 V2.1 3 1.0.0-rc1 2026-12-01 20261201T101500Z rev-7 checkpoint-500 version=3 9f2c1ab latest main"
)
NAMES = "llama Llama-3.1-70B-Instruct gpt2 mistral-v0.3 70b 8x7B t5 r1-distill deadbeef e5 model"


@pytest.mark.parametrize("name", [*VERSIONS.split(), *NAMES.split()])
def test_only_a_name_that_is_all_version_is_warned_of(name, caplog):
    assert default_name(SimpleNamespace(manifest=SimpleNamespace(name=name, source=f"s3://b/{name}"))) == name
    assert ("name_is_a_version" in caplog.text) == (name in VERSIONS.split())
