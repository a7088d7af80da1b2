"""The step that ends each image's build."""

import pytest

from testbed.process import run
from tests.deploy.bases import Base

pytestmark = [pytest.mark.packaging, pytest.mark.slow]


def test_no_import_compiles_afterwards_though_a_package_has_a_broken_file(tmp_path):
    base = Base.of(tmp_path, {"vllm==0.35.0": []})
    (base.site / "vllm/a_template.py").write_text("def {{ name }}():")

    def loaded_from():
        lines = run([base.python, "-B", "-v", "-c", "import vllm"]).stderr.splitlines()
        (line,) = (line for line in lines if line.startswith("# code object from") and "/vllm/" in line)
        return line

    assert ".pyc" not in loaded_from()
    result = base.build("compile_bytecode.py")
    assert result.code == 0, result
    assert ".pyc" in loaded_from()
