"""The installed vLLM, made to look like another release. Put the folder first on the path."""

import importlib.util
from pathlib import Path

from testbed.checkpoints import write_files


def reporting(folder: Path, **versions: str) -> Path:
    for name, version in versions.items():
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        write_files({f"{name}-{version}.dist-info/METADATA": metadata.encode()}, folder)
    return folder


def without(folder: Path, *names: str) -> Path:
    """A vLLM of links to the real one, whose modules end by deleting these "path/module.py:name"."""
    site = Path(importlib.util.find_spec("vllm").origin).parents[1]
    for name in names:
        path, _, attribute = f"vllm/{name}".partition(":")
        for parent in reversed(Path(path).parents[:-1]):
            if (folder / parent).is_symlink():
                (folder / parent).unlink()
            if not (folder / parent).exists():
                (folder / parent).mkdir(parents=True)
                for entry in (site / parent).iterdir():
                    if entry.name != "__pycache__":
                        (folder / parent / entry.name).symlink_to(entry)
        source = (folder / path).read_text()
        (folder / path).unlink()
        (folder / path).write_text(f"{source}\ndel {attribute}\n")
    return folder
