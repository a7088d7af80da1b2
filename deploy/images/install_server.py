"""Add modelstage to the Python of a vLLM image, or fail. The build step of Dockerfile.server and .ray.

Usage: python3 install_server.py CHECKOUT [EXTRA | NAME==VERSION]... It needs only the standard library and
changes the interpreter that runs it.
"""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

# With the fetcher's dependencies, these are all that may be replaced. pip keeps one that is new enough.
OURS = {"modelstage", "runai-model-streamer", "runai-model-streamer-s3", "boto3", "s3transfer"}

PIP_SETTINGS = {
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}


def pip_command(scratch: Path) -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # An environment made by uv, as in vLLM's CPU image, has no pip. Borrow one and leave none behind.
    venv.create(scratch / "pip", with_pip=True, symlinks=True)
    return [str(scratch / "pip/bin/pip"), "--python", sys.executable]


def fetcher_pins(checkout: Path) -> dict[str, str]:
    lock = (checkout / "requirements/fetcher.txt").read_text()
    return dict(re.findall(r"^([\w.-]+)==(\S+)", lock, re.MULTILINE))


def sdk_constraints(pins: dict[str, str]) -> list[str]:
    """The fetcher's AWS SDK, and the boto3 that goes with it.

    aiobotocore accepts few botocore releases, and the streamer needs boto3, which needs a botocore at
    least as new as itself. Without the bound pip would download one boto3 after another to find that out.
    """
    return [
        f"aiobotocore=={pins['aiobotocore']}",
        f"botocore=={pins['botocore']}",
        f"boto3<={pins['botocore']}",
    ]


def describe_as_satisfied(folder: Path, movable: set[str]) -> None:
    """Write metadata in which the base's packages need nothing, unless an extra is asked for.

    A base may override what its packages declare, as vLLM's does with torch's NCCL. pip has no overrides, and
    would put the declared version back. With this folder first on its path, it sees nothing to mend.
    """
    folder.mkdir()
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        name = re.sub(r"[-_.]+", "-", metadata.get("Name", "")).lower()
        info = folder / f"{name.replace('-', '_')}.dist-info"
        # The first distribution on the path is the one that gets imported.
        if not name or name in movable or info.exists():
            continue
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {distribution.version}"]
        lines += [f"Provides-Extra: {extra}" for extra in metadata.get_all("Provides-Extra", [])]
        lines += [f"Requires-Dist: {r}" for r in distribution.requires or [] if re.search(r";.*\bextra\b", r)]
        info.mkdir()
        (info / "METADATA").write_text("\n".join(lines) + "\n")


def install(pip: list[str], checkout: Path, extras: list[str], versions: list[str], scratch: Path) -> None:
    pins, base = fetcher_pins(checkout), scratch / "base"
    describe_as_satisfied(base, movable=OURS | pins.keys())
    kept = subprocess.check_output([*pip, "freeze", "--all", "--path", base], text=True)
    constraints = scratch / "constraints.txt"
    constraints.write_text("\n".join([kept, *versions, *sdk_constraints(pins)]))

    path = os.pathsep.join(filter(None, [str(base), os.environ.get("PYTHONPATH")]))
    wanted = f"{checkout}[{','.join(['stream', *extras])}]"
    command = [*pip, "install", "--no-warn-conflicts", "--constraint", str(constraints), wanted, "boto3"]
    if subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode:
        sys.exit("pip could not install modelstage without changing the base image's packages.")


def complaints(pip: list[str]) -> set[str]:
    """What `pip check` objects to. vLLM's images come with a few of their own."""
    result = subprocess.run([*pip, "check"], capture_output=True, text=True)
    if result.returncode == 0:
        return set()
    if not result.stdout:
        sys.exit(f"pip check could not run:\n{result.stderr}")
    return set(result.stdout.splitlines())


def main(checkout: Path, arguments: list[str]) -> None:
    versions = [each for each in arguments if "==" in each]
    extras = [each for each in arguments if each not in versions]
    os.environ.update(PIP_SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        pip = pip_command(scratch)
        before = complaints(pip)
        install(pip, checkout, extras, versions, scratch)
        if new := complaints(pip) - before:
            sys.exit("Installing modelstage breaks packages of the base image:\n" + "\n".join(sorted(new)))

    if subprocess.run([sys.executable, "-Wignore", "-m", "modelstage_vllm.compat", *extras]).returncode:
        sys.exit("modelstage cannot work without that. Choose another BASE_IMAGE.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
