"""The project's own habits."""

import ast
import re

import modelstage
from testbed.process import ROOT, run
from testbed.process import modelstage as command


def test_every_copy_of_the_version_is_the_packages():
    result = run([ROOT / "scripts" / "copy-version", "--check"])
    assert (result.code, result.stdout) == (0, ""), result
    assert command("--version").stdout.split()[-1] == modelstage.__version__
    assert re.search(rf"^## {re.escape(modelstage.__version__)}$", (ROOT / "CHANGELOG.md").read_text(), re.M)


def test_every_module_and_class_says_what_it_is():
    silent = []
    for path in [*(ROOT / "fetcher").rglob("*.py"), *(ROOT / "server").rglob("*.py")]:
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Module | ast.ClassDef)]
        silent += [(path.name, getattr(node, "name", "")) for node in nodes if not ast.get_docstring(node)]
    assert silent == []


def test_the_map_of_the_code_has_every_folder():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    folders = [
        path.parent.name
        for package in ("fetcher", "server")
        for path in (ROOT / package).rglob("__init__.py")
    ]
    assert [name for name in folders if f"{name}/" not in text] == []
