"""The build step of Dockerfile.server and Dockerfile.ray. The cluster tests run it on a real vLLM."""

import sys

import pytest

from testbed.process import ROOT
from testbed.stores import program
from tests.deploy.bases import Base

pytestmark = [pytest.mark.packaging, pytest.mark.slow]

SOUND = {"vllm==0.35.0": [], "torch==2.13.0": [], "numpy==2.2.0": []}


def install(base, *extras):
    return base.build("install_server.py", ROOT, *extras)


@pytest.mark.parametrize("python", [sys.executable, "python3.14"], ids=["this", "3.14"])
def test_what_the_base_has_overridden_or_left_out_stays_so(tmp_path, python):
    wanted = ["nvidia-nccl-cu13==0.0.1", "cuda-bindings==0.0.1", "any-kernels==0.0.1", "left-out==0.0.1"]
    overridden = {"nvidia-nccl-cu13==0.0.2": [], "cuda-bindings==0.0.2": [], "any-kernels==0.0.2": []}
    packages = {"vllm==0.35.0": [], "numpy==2.2.0": [], "torch==2.13.0a0+nv26.03": wanted, **overridden}
    base = Base.of(tmp_path, packages, program(python))
    base.add_system_package("distro-tool==1.1build1")  # No valid version, as some of Ubuntu's.
    for pin in wanted:
        base.offer(pin)
    before = base.pins()

    result = install(base)

    assert result.code == 0, result
    assert before <= base.pins()
    assert not base.pins() & set(wanted)


def test_what_modelstage_itself_needs_is_moved(tmp_path):
    base = Base.of(tmp_path, SOUND | {"click==7.0": [], "boto3==1.0.0": [], "botocore==1.0.0": []})
    result = install(base)
    assert result.code == 0, result
    assert not base.pins() & {"click==7.0", "boto3==1.0.0", "botocore==1.0.0"}


def test_the_bases_cryptography_and_blake3_are_replaced_only_if_too_old(tmp_path):
    base = Base.of(
        tmp_path, SOUND | {"cryptography==45.0.1": ["cffi"], "cffi==1.17.1": [], "blake3==0.4.1": []}
    )
    result = install(base)
    assert result.code == 0, result
    assert base.pins() >= {"cryptography==45.0.1", "cffi==1.17.1"}
    assert "blake3==0.4.1" not in base.pins()


def test_a_vllm_that_lacks_what_we_need_fails_the_build_and_an_old_complaint_does_not(tmp_path):
    base = Base.of(tmp_path, {"vllm==0.9.0": [], "torch==2.13.0": [], "legacy==1": ["never-installed"]})
    result = install(base)
    assert result.code == 1
    assert "0.9.0" in result.stderr
    assert "vllm.model_executor.model_loader.register_model_loader" in result.stderr
    assert result.stderr.endswith("Choose another BASE_IMAGE.\n")


def test_a_new_pip_check_error_fails_the_build(tmp_path):
    result = install(Base.of(tmp_path, SOUND | {"legacy==1": ["botocore<1.20"]}))
    assert result.code == 1
    assert "breaks packages of the base image" in result.stderr
    assert "legacy 1 has requirement botocore<1.20" in result.stderr


@pytest.mark.parametrize(
    ("packages", "extras", "complaint"),
    [
        ({"vllm==0.35.0": [], "torch==1.0.0": []}, [], "depends on torch"),
        ({"vllm==0.32.0": [], "torch==2.13.0": [], "protobuf==1.0": []}, ["ray"], "depends on protobuf"),
    ],
)
def test_a_package_that_will_not_do_is_not_replaced(tmp_path, packages, extras, complaint):
    base = Base.of(tmp_path, packages)
    result = install(base, *extras)
    assert result.code == 1
    assert complaint in result.stdout
    assert result.stderr.endswith("without changing the base image's packages.\n")
    assert base.pins() == set(packages)
