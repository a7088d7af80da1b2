"""A stand-in for NVIDIA's driver, with which the official vLLM boots until it needs a real GPU."""

import subprocess
from pathlib import Path

from testbed.stores import program


class StandInDriver:
    """It shows which processes initialise CUDA. See nvidia_driver.c."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "cuinit.log"
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            source = Path(__file__).with_name("nvidia_driver.c")
            command = [program("cc"), "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source]
            subprocess.run(command, check=True)
        self.env = {
            "LD_LIBRARY_PATH": str(folder),
            "STAND_IN_CUINIT_LOG": str(self.log),
            "VLLM_TARGET_DEVICE": None,
        }

    def initialised_in(self) -> set[int]:
        """Process IDs."""
        return set(map(int, self.log.read_text().split())) if self.log.exists() else set()
