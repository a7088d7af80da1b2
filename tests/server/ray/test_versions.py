"""Ray and vLLM come in pairs."""

import re
import warnings

import pytest

from modelstage_vllm import compat
from modelstage_vllm.ray import build_openai_app, build_processor, llm_config
from testbed.process import ROOT
from tests.server.ray.examples import kuberay
from tests.support.releases import reporting


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_this_environment_is_a_tested_pair_and_has_what_we_need_of_ray():
    assert compat.is_tested_on_ray()
    assert compat.missing("ray") == []


def test_the_manifests_and_the_image_have_the_newest_tested_ray_and_the_token_that_it_needs():
    service = kuberay("ray-service.yaml")["RayService"]["spec"]["rayClusterConfig"]
    job = kuberay("ray-job.yaml")["RayJob"]["spec"]["rayClusterSpec"]
    image = re.search("RAY_VERSION=(.*)", (ROOT / "Dockerfile.ray").read_text())[1]
    assert service["rayVersion"] == job["rayVersion"] == image
    assert image.startswith("{}.{}.".format(*max(compat.VLLM_BY_RAY)))
    assert service["authOptions"] == job["authOptions"] == {"mode": "token"}


@pytest.mark.parametrize("builder", [build_openai_app, build_processor, llm_config])
@pytest.mark.parametrize(("ray", "vllm"), [("2.61.0", "0.32.0"), ("2.9.3", "0.34.0"), ("2.62.0", "0.36.0")])
def test_each_builder_first_names_an_untested_pair(builder, ray, vllm, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(reporting(tmp_path, ray=ray, vllm=vllm))
    warnings.filterwarnings("error", "modelstage is tested")
    with pytest.raises(UserWarning, match=f"Ray 2.61 with vLLM 0.34, and found Ray {ray} with vLLM {vllm}"):
        builder({})
