"""Stand-ins for a vLLM image: real virtual environments with the metadata of a few packages."""

import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from testbed.checkpoints import write_files
from testbed.process import ROOT, Result, run

# Taken before the tests move HOME, under which a user may have configured a package index.
INSTALLER_HOME = os.environ.get("HOME")
Packages = dict[str, list[str]]
"""Requirements, by NAME==VERSION."""


def files_of(pin: str, requirements: list[str]) -> dict[str, str]:
    """A package with one module, and no bytecode."""
    name, version = pin.split("==")
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in requirements]
    files = {
        f"{module}/__init__.py": "",
        f"{info}/METADATA": "\n".join(headers) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}


def _write(files: dict[str, str], folder: Path) -> None:
    write_files({name: text.encode() for name, text in files.items()}, folder)


@dataclass(frozen=True)
class Base:
    """An environment that the build steps can change."""

    root: Path

    @classmethod
    def of(cls, root: Path, packages: Packages, python: str = sys.executable) -> "Base":
        subprocess.run([python, "-m", "venv", "--without-pip", root], check=True)
        (root / "wheels").mkdir()
        base = cls(root)
        for pin, requirements in packages.items():
            _write(files_of(pin, requirements), base.site)
        return base

    @property
    def python(self) -> Path:
        return self.root / "bin/python"

    @property
    def site(self) -> Path:
        (site,) = self.root.glob("lib/*/site-packages")
        return site

    def add_system_package(self, pin: str) -> None:
        """On the path, but outside the folder that pip installs into."""
        _write(files_of(pin, []), self.root / "system")
        (self.site / "system.pth").write_text(f"{self.root / 'system'}\n")

    def offer(self, pin: str) -> None:
        """Let pip find this package, as it would on an index."""
        name, version = pin.replace("-", "_").split("==")
        with zipfile.ZipFile(self.root / f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in files_of(pin, []).items():
                wheel.writestr(path, text)

    def pins(self) -> set[str]:
        names = (path.stem.replace("-", "==") for path in self.site.glob("*.dist-info"))
        return {name.replace("_", "-") for name in names}

    def build(self, script: str, *arguments: object) -> Result:
        """Run a script of deploy/images, as a Dockerfile does."""
        env = {"PIP_FIND_LINKS": self.root / "wheels", "PYTHONPATH": None, "HOME": INSTALLER_HOME}
        return run([self.python, ROOT / "deploy/images" / script, *arguments], env=env, timeout=900)
