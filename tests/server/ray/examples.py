"""The examples of docs/ray.md and deploy/kuberay, as they are written."""

from pathlib import Path
from typing import Any

import yaml

from testbed.process import ROOT
from tests.support.docs import example


def save_example(name: str, folder: Path) -> Path:
    """Write out the block of docs/ray.md whose first line is the comment `# name`."""
    (folder / name).write_text(example("ray.md", name))
    return folder / name


def kuberay(name: str) -> dict[str, Any]:
    """The manifests of one file, by kind."""
    return {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kuberay" / name).read_text())}
