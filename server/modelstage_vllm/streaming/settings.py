"""How and for whom a stream runs."""

from dataclasses import dataclass
from pathlib import Path

import torch

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.demand import Demands
from modelstage.options import Options


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    """The defaults are those of one rank that streams to host memory."""

    timeout: float = Options.timeout
    buffer_dir: Path | None = None
    """Where head start left its pieces."""
    device: str = "cpu"
    """Where the streamer's ring is. `cuda:N` selects its device ring."""
    destination: str | None = None
    """Where the tensors are to be. By default they stay where they arrive."""
    distributed: bool = False
    rank: str = "0"
    local_ranks: int = 1
    verify: bool = True
    demands: Demands = ()


def settings_for(
    device: str, *, device_ring: bool, timeout: float, buffer_dir: Path | None = None
) -> StreamSettings:
    """This also initialises the device, and so refuses one that does not work before anything is read."""
    try:
        resolved = torch.zeros(1, device=device).device  # Now with its number.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelstageError(
            Reason.BAD_SETTING, f"Cannot use device {device}: {error}.", "Pass cpu, or a GPU such as cuda:0."
        ) from None
    ring = str(resolved) if device_ring and resolved.type == "cuda" else "cpu"
    return StreamSettings(timeout=timeout, buffer_dir=buffer_dir, device=ring, destination=str(resolved))
