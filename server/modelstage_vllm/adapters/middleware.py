"""Joins the resolver to vLLM's running server, and shows it the requests."""

import os

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.lora.resolver import LoRAResolverRegistry

from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage_vllm.adapters.api_server import ApiServer
from modelstage_vllm.adapters.on_demand import OnDemand
from modelstage_vllm.adapters.resolver import has_key
from modelstage_vllm.adapters.settings import AdapterSettings
from modelstage_vllm.engine.names import PLUGIN

_RECORD = "adapters"
_RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class AdapterMiddleware:
    """It must be the innermost, so that it sees a request as the user's own middleware leaves it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._adapters: OnDemand | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, self._following_lifespan(scope, send))
            return
        has_key.set(_has_key(scope))
        if scope["type"] != "http" or not (adapters := self._adapters):
            await self._app(scope, receive, send)
            return

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                adapters.follow_vllm()  # So that /metrics agrees with an answer once its client has it.
            await send(message)

        with adapters.usage.watching(scope, receive) as watched:
            await self._app(scope, watched, answer)

    def _following_lifespan(self, scope: Message, send: Send) -> Send:
        async def wrapped(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                allow_resolvers()
                progress = Progress(Options.read().state_dir, _RECORD)
                self._adapters = OnDemand(AdapterSettings.received(), ApiServer(scope["app"].state), progress)
                LoRAResolverRegistry.get_resolver(PLUGIN).adapters = self._adapters
            elif message["type"] == "lifespan.shutdown.complete" and self._adapters:
                await self._adapters.close()
            await send(message)

        return wrapped


def _has_key(scope: Message) -> bool:
    """Whether the client could use every route. vLLM itself asks for --api-key only on some."""
    guards = (each for each in scope["app"].user_middleware if each.cls is AuthenticationMiddleware)
    return all(each.cls(None, **each.kwargs).verify_token(Headers(scope=scope)) for each in guards)


def allow_resolvers() -> None:
    """vLLM asks its resolvers only with this variable, which also gives it routes that load any path.

    It reads the variable for those routes once, when it builds its application, and for the resolvers on
    each request. Set in between, the routes never exist, however they are spelt, unless the user set it.
    """
    os.environ[_RUNTIME_LORA] = "1"
    if not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        raise RuntimeError(
            f"This vLLM does not read {_RUNTIME_LORA} again, so --adapters cannot work with it."
        )
