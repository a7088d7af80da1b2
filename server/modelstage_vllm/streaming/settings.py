"""How and for whom a stream runs."""

from dataclasses import dataclass
from pathlib import Path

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
