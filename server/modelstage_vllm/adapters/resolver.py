"""What vLLM asks when a request names a model that it does not list."""

from contextvars import ContextVar
from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm.exceptions import GracefulHTTPError
from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.adapters.refusals import is_refusal

if TYPE_CHECKING:  # Every process of vLLM imports this module, and only the API server needs that one.
    from modelstage_vllm.adapters.on_demand import OnDemand

_ANY_ID = 1  # vLLM replaces it.
_SEE_LOG = "The server's log says why."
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
        try:
            path = await self.adapters.path_of(lora_name, may_load=has_key.get()) if self.adapters else None
        except ModelstageError as error:
            raise _answer(lora_name, error) from None
        return _Request(lora_name, _ANY_ID, str(path)) if path else None


def _answer(name: str, error: ModelstageError) -> Exception:
    """A client learns what is wrong with its adapter. Where that is kept is for the log alone."""
    answer: Exception
    if is_refusal(error):
        # Every URI, URL and path has a slash. Cutting one out could leave a part, as it may have spaces.
        told = next((text for text in (error.message, error.problem) if "/" not in text), _SEE_LOG)
        named = "" if repr(name) in told else f"The adapter {name!r} is refused. "
        answer = GracefulHTTPError(f"{error.reason.slug}: {named}{told}", HTTPStatus.BAD_REQUEST)
    else:
        why = "There is no room for it." if error.reason is Reason.VOLUME_FULL else _SEE_LOG
        text = f"{error.reason.slug}: The adapter {name!r} cannot be loaded now. {why} Try again."
        answer = GracefulHTTPError(text, HTTPStatus.SERVICE_UNAVAILABLE)
    return answer
