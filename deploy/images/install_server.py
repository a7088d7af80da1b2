"""Add modelstage to the Python of a vLLM image, or fail. The build step of Dockerfile.server.

Usage: python3 install_server.py CHECKOUT. It needs only the standard library and changes the
interpreter that runs it.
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

# Built against each other and against the image's CUDA, so an index has no safe replacement.
KEPT = re.compile(r"(vllm|torch|triton)([-_].*)?|torch(vision|audio|codec)", re.IGNORECASE)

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


def kept_pins() -> list[str]:
    # The first distribution on the path is the one that gets imported.
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        if KEPT.fullmatch(distribution.name or ""):
            versions.setdefault(distribution.name, distribution.version)
    return [f"{name}=={version}" for name, version in versions.items()]


def sdk_pins(checkout: Path) -> list[str]:
    """The fetcher's AWS SDK, and the boto3 that goes with it.

    aiobotocore accepts few botocore releases, and the streamer needs boto3, which needs a botocore at
    least as new as itself. Without the bound pip would download one boto3 after another to find that out.
    """
    lock = (checkout / "requirements/fetcher.txt").read_text()
    pins = dict(re.findall(r"^(aiobotocore|botocore)==(\S+)", lock, re.MULTILINE))
    return [
        f"aiobotocore=={pins['aiobotocore']}",
        f"botocore=={pins['botocore']}",
        f"boto3<={pins['botocore']}",
    ]


def complaints(pip: list[str]) -> set[str]:
    """What `pip check` objects to. vLLM's images come with a few of their own."""
    result = subprocess.run([*pip, "check"], capture_output=True, text=True)
    if result.returncode == 0:
        return set()
    if not result.stdout:
        sys.exit(f"pip check could not run:\n{result.stderr}")
    return set(result.stdout.splitlines())


def main(checkout: Path) -> None:
    os.environ.update(PIP_SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        pip = pip_command(scratch)
        before = complaints(pip)

        constraints = scratch / "constraints.txt"
        constraints.write_text("\n".join([*kept_pins(), *sdk_pins(checkout)]))
        install = [*pip, "install", "--no-warn-conflicts", "--constraint", str(constraints)]
        if subprocess.run([*install, f"{checkout}[stream]", "boto3"]).returncode:
            sys.exit("pip could not install modelstage beside the base image's vLLM and torch.")

        if new := complaints(pip) - before:
            sys.exit("Installing modelstage breaks packages of the base image:\n" + "\n".join(sorted(new)))

    if subprocess.run([sys.executable, "-m", "modelstage_vllm.compat"]).returncode:
        sys.exit("This base image is not supported. Choose another BASE_IMAGE.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
