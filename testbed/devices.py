"""The devices that torch can stream to here."""

import functools
import shutil
import subprocess
import sys


@functools.cache
def gpus() -> list[str]:
    """Asked in another process, so that this one can still fork."""
    if not shutil.which("nvidia-smi"):
        return []
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [f"cuda:{number}" for number in range(int(count))]
