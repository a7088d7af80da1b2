"""How and for whom a stream runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.policy import Policy


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    """The defaults are those of one rank that streams to host memory."""

    timeout: float = Options.timeout
    buffer_dir: Path | None = None
    """Where the pod's window is."""
    window_size: int | None = None
    node_cache: Path | None = None
    node_cache_size: int | None = None
    device: str = "cpu"
    """Where the streamer's ring is. `cuda:N` selects its device ring."""
    destination: str | None = None
    """Where the tensors are to be. By default they stay where they arrive."""
    distributed: bool = False
    rank: str = "0"
    local_ranks: int = 1
    sharers: int = 1
    """How many of the local ranks make this same load."""
    purpose: str = ""
    """Tells that load from others of the same model, such as a draft's."""
    policy: Policy = field(default_factory=Policy)

    @classmethod
    def of(cls, options: Options) -> "StreamSettings":
        return cls(
            timeout=options.timeout,
            buffer_dir=options.buffer_dir,
            window_size=options.head_start or None,
            node_cache=options.node_cache,
            node_cache_size=options.node_cache_size,
        )


def settings_for(device: str, options: Options) -> StreamSettings:
    """This also initialises the device, and so refuses one that does not work before anything is read."""
    try:
        resolved = torch.zeros(1, device=device).device  # Now with its number.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelstageError(
            Reason.BAD_SETTING, f"Cannot use device {device}: {error}.", "Pass cpu, or a GPU such as cuda:0."
        ) from None
    ring = str(resolved) if options.device_ring and resolved.type == "cuda" else "cpu"
    return replace(StreamSettings.of(options), device=ring, destination=str(resolved))
