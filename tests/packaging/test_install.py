"""The distribution works outside the checkout, with its base dependencies alone."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from testbed.checkpoints import checkpoint, header_of, read_files, shard_names
from testbed.process import ROOT, run
from testbed.stores import program

pytestmark = pytest.mark.packaging

# Taken before the tests move HOME, under which a user may have configured a package index.
INSTALLER_ENV = dict(os.environ)
PACKAGES = {"modelstage": "fetcher", "modelstage_vllm": "server"}


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, env=INSTALLER_ENV, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*args, cwd):
    call(ROOT / "scripts" / "uv", *args, cwd=cwd)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what the build reads, edits that are not yet committed included."""
    copy = tmp_path_factory.mktemp("source")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    for folder in PACKAGES.values():
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so that a file missing there shows too."""
    out = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", out, cwd=source)
    (path,) = out.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def git_url(source):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for args in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        call(*git, *args, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_both_packages_and_the_licence_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    expected = {path for folder in PACKAGES.values() for path in read_files(source / folder)}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert {f"{package}/py.typed" for package in PACKAGES} <= expected
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


@pytest.mark.parametrize(
    ("origin", "newest"), [("wheel", True), ("git_url", False)], ids=["wheel-3.14", "git"]
)
def test_fetch_stages_a_model_with_neither_torch_nor_vllm(request, bucket, tmp_path, origin, newest):
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "modelstage"))
    uv("venv", "--python", program("python3.14") if newest else sys.executable, "venv", cwd=tmp_path)
    uv("pip", "install", "--python", python, request.getfixturevalue(origin), cwd=tmp_path)
    locate = (
        "import importlib.util, json, sys;"
        "print(json.dumps({n: s.origin for n in sys.argv[1:] if (s := importlib.util.find_spec(n))}))"
    )
    found = json.loads(call(python, "-c", locate, *PACKAGES, "torch", "vllm", cwd=tmp_path))
    assert set(found) == set(PACKAGES)
    assert all(path.startswith(str(tmp_path)) for path in found.values())

    files = checkpoint()
    result = run([command, "fetch", bucket.upload(files), "staged"], env=bucket.store.env, cwd=tmp_path)

    assert result.code == 0, result
    staged = read_files(tmp_path / "staged")
    expected = files | {name: header_of(files[name]) for name in shard_names(files)}
    assert {name: staged[name] for name in files} == expected
    assert json.loads(staged["modelstage.json"])["format"] == 3

    report = run([command, "check", bucket.uri("model"), "--json"], env=bucket.store.env)
    assert json.loads(report.stdout)["steps"][-1]["detail"] == "not installed here"
    serve = run([command, "serve", tmp_path / "staged"])
    assert (serve.reason, "vllm is not installed" in serve.stderr) == ("bad_setting", True)
