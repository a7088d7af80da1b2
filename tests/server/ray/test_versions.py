"""Ray and vLLM come in pairs."""

import re
import tomllib
import warnings

import pytest

from modelstage_vllm import compat
from modelstage_vllm.ray import build_openai_app, build_processor, llm_config
from testbed.process import ROOT
from tests.server.ray.examples import kuberay


def test_the_extra_the_manifests_and_this_environment_agree_with_the_checked_range():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["ray"]
    declared = {re.sub(r"\[.*]", "", requirement) for requirement in extra}
    for name, (first, beyond) in compat.WITH_RAY.items():
        assert "{}>={}.{},<{}.{}".format(name, *first, *beyond) in declared
    assert compat.untested(compat.WITH_RAY) == []
    service = kuberay("ray-service.yaml")["RayService"]["spec"]["rayClusterConfig"]
    job = kuberay("ray-job.yaml")["RayJob"]["spec"]["rayClusterSpec"]
    assert service["rayVersion"] == job["rayVersion"] == compat.version_of("ray")


@pytest.mark.parametrize("builder", [build_openai_app, build_processor, llm_config])
@pytest.mark.parametrize(("name", "version"), [("ray", "2.61.0"), ("ray", "2.9.3"), ("vllm", "0.35.0")])
def test_each_builder_first_names_a_version_outside_the_range(builder, name, version, tmp_path, monkeypatch):
    info = tmp_path / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    warnings.filterwarnings("error", "On Ray")
    with pytest.raises(UserWarning, match=f"tested with {name}>=.* found {version}"):
        builder({})
