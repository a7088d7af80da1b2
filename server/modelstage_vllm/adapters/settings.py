"""What the supervisor tells vLLM's processes. It goes in a file, as keys and CAs may outgrow a variable."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from modelstage.policy import Policy
from modelstage.stores.location import Connection, Location

VARIABLE = "_MODELSTAGE_ADAPTER_SETTINGS"
MIDDLEWARE = "modelstage_vllm.adapters.middleware.AdapterMiddleware"
WORKER_EXTENSION = "modelstage_vllm.adapters.worker.Extension"
STORE_SECONDS = 5.0
"""The longest that a lookup waits for a store that makes no progress. A client is waiting too."""


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """It holds no secret."""

    source: Location
    connection: Connection | None
    timeout: float
    policy: Policy
    size: int
    folder: str
    """Where adapters are staged. No other server uses it."""
    model: str
    """The staged base model."""
    max_rank: int
    arguments: dict[str, str | bool] = field(default_factory=dict)
    """Those of the engine that bear on an adapter."""
    worker_extension: str | None = None
    """The user's own, since vLLM takes only one."""

    def hand_over(self) -> dict[str, str]:
        """The variables for vLLM's processes."""
        path = Path(self.folder, "settings.json")
        path.write_bytes(msgspec.json.encode(self))
        return {VARIABLE: str(path)}

    @classmethod
    def received(cls) -> "AdapterSettings":
        return msgspec.json.decode(Path(os.environ[VARIABLE]).read_bytes(), type=cls)
