"""The guards of Dockerfile.server's build step, on bases that it must refuse.

Each base is a real virtual environment with the metadata of a package that makes it unfit. The build that
succeeds, on a real vLLM, is part of the cluster tests.
"""

import sysconfig
import venv
from pathlib import Path

import pytest

from testbed.process import ROOT, run

pytestmark = [pytest.mark.packaging, pytest.mark.slow]


def install_on(base: Path, distributions: dict[str, str]):
    venv.create(base, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(base)}))
    for pin, requirement in distributions.items():
        name, version = pin.split("==")
        folder = site / f"{name}-{version}.dist-info"
        folder.mkdir()
        needs = f"Requires-Dist: {requirement}\n" if requirement else ""
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
    return run([base / "bin/python", ROOT / "deploy/images/install_server.py", ROOT], timeout=600)


def test_an_unsupported_vllm_fails_the_build_and_an_old_complaint_does_not(tmp_path):
    result = install_on(tmp_path, {"vllm==0.9.0": "", "torch==2.13.0": "", "legacy==1": "never-installed"})
    assert result.code == 1
    assert "0.9.0" in result.stderr
    assert result.stderr.endswith("Choose another BASE_IMAGE.\n")


def test_a_new_pip_check_error_fails_the_build(tmp_path):
    result = install_on(tmp_path, {"vllm==0.35.0": "", "torch==2.13.0": "", "legacy==1": "botocore<1.20"})
    assert result.code == 1
    assert "breaks packages of the base image" in result.stderr
    assert "legacy 1 has requirement botocore<1.20" in result.stderr


def test_a_torch_that_will_not_do_is_not_replaced(tmp_path):
    result = install_on(tmp_path, {"vllm==0.35.0": "", "torch==1.0.0": ""})
    assert result.code == 1
    assert "depends on torch" in result.stdout
    assert result.stderr.endswith("beside the base image's vLLM and torch.\n")
    assert [path.name for path in tmp_path.glob("lib/*/site-packages/torch*")] == ["torch-1.0.0.dist-info"]
