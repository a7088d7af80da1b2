"""What vLLM asks when a request names a model that it does not list."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver

if TYPE_CHECKING:  # Every process of vLLM imports this module, and only the API server needs that one.
    from modelstage_vllm.adapters.on_demand import OnDemand

_ANY_ID = 1  # vLLM replaces it.
has_key = ContextVar("has_key", default=True)
"""Whether the request under way may load an adapter."""


class _Request(LoRARequest):  # type: ignore[misc]
    """vLLM loads from `lora_path`, and shows clients `path` as the root in /v1/models."""

    @property
    def path(self) -> str:
        return str(self.lora_name)


class AdapterResolver(LoRAResolver):  # type: ignore[misc]
    """vLLM collects its resolvers before its server exists, so the middleware supplies `adapters` later."""

    adapters: "OnDemand | None" = None

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        path = await self.adapters.path_of(lora_name, may_load=has_key.get()) if self.adapters else None
        return _Request(lora_name, _ANY_ID, str(path)) if path else None
