"""Which releases count as tested. tests/contract and tests/end_to_end have what happens on the others."""

import os
import re
import sys
import tomllib

import pytest

from modelstage_vllm import compat, engine_args
from modelstage_vllm.boot.method import VARIABLE
from testbed.checkpoints import checkpoint, write_files
from testbed.process import ROOT
from tests.support.releases import reporting


@pytest.fixture
def report(tmp_path, monkeypatch):
    def forget():
        compat.untested.cache_clear()
        compat.warn_if_untested.cache_clear()

    forget()
    yield lambda version: monkeypatch.syspath_prepend(reporting(tmp_path, vllm=version))
    forget()


@pytest.mark.parametrize(
    ("version", "tested"),
    [
        ("0.32.0+cpu", True),
        ("0.36.2", True),
        ("0.35.1rc1.dev7+gabc", True),
        ("0.36.1rc1.dev7+gabc", False),
        ("0.37.0", False),
        ("1.0.0", False),
        ("0.9.0", False),
        ("dev", False),
    ],
)
def test_a_release_outside_the_range_is_named_once(version, tested, report, caplog):
    report(version)
    compat.warn_if_untested()
    compat.warn_if_untested()
    assert compat.is_tested() == tested
    assert [version in record.getMessage() for record in caplog.records] == ([] if tested else [True])


@pytest.mark.parametrize(("version", "method"), [("0.36.0", "fork"), ("0.99.0", "spawn")])
def test_engine_args_gives_up_the_fork_on_an_untested_release(
    version, method, report, tmp_path, monkeypatch, caplog
):
    report(version)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    model = write_files(checkpoint(), tmp_path / "tiny")
    assert engine_args(model, boot="fork") == engine_args(model, boot="fork")
    assert os.environ[VARIABLE] == method
    assert caplog.text.count("untested_version") == (method == "spawn")


def test_the_extras_let_in_any_later_vllm_or_ray():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [each for each in extras["server"] + extras["ray"] if each.startswith(("vllm", "ray"))] == [
        "vllm>={}.{}".format(*compat.TESTED["vllm"][0]),
        "ray[data,serve]>={}.{}".format(*min(compat.VLLM_BY_RAY)),
    ]


def test_the_base_image_is_the_wheel_of_the_contract_tests_and_the_last_tested():
    wheel = re.search("vllm==(.*)", (ROOT / "requirements/official.in").read_text())[1]
    assert f"vllm-openai:v{wheel}\n" in (ROOT / "Dockerfile.server").read_text()
    assert wheel.startswith("{}.{}.".format(*compat.TESTED["vllm"][1]))
