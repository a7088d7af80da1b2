"""Streaming to a device that the user names."""

from pathlib import Path

import torch

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.streaming.settings import StreamSettings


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
