"""All that we use and see of vLLM's API server. tests/contract/test_resolver.py holds each release to it."""

import contextlib
import json
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from starlette.types import Message, Receive
from vllm.entrypoints.serve.lora.protocol import UnloadLoRAAdapterRequest

from modelstage.model.contents import shorten

_SAGEMAKER_HEADER = b"x-amzn-sagemaker-adapter-identifier"
_FORM_FIELD = re.compile(rb'name="?model"?(?:\r\n[^\r]{1,200}){0,4}\r\n\r\n([^\r]{1,512})\r\n')
_FORM_FIELD_BYTES = 2048


class ApiServer:
    """`state` is that of vLLM's application, once it has started."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._models = state.openai_serving_models
        self._engine = state.engine_client

    def lists(self, name: str, path: Path) -> bool:
        """Whether requests for this name get the adapter at this path."""
        listed = self._models.lora_requests.get(name)
        return bool(listed) and listed.lora_path == str(path)

    def lists_otherwise(self, name: str, path: Path) -> bool:
        """Where the user has opened vLLM's routes, anybody can load our copy under another name."""
        others = (listed for key, listed in self._models.lora_requests.items() if key != name)
        return any(listed.lora_path.rstrip("/") == str(path) for listed in others)

    def is_resolving(self, name: str) -> bool:
        lock = self._models.lora_resolver_lock.get(name)
        return bool(lock and lock.locked())

    def may_be_running(self, name: str) -> bool:
        """The engine can outlast an HTTP request, until its abort or for a response in the background."""
        if getattr(getattr(self._state, "openai_serving_responses", None), "background_tasks", None):
            return True
        return any(each.lora_name == name for each in self._engine.output_processor.request_states.values())

    async def try_adapter(self, name: str, path: Path, *, whole: bool) -> str | None:
        """A sentence on why the workers cannot use it, if they cannot. Each may hold only some layers."""
        answers = await self._engine.collective_rpc("modelstage_try_adapter", args=(name, str(path)))
        problems, lost, used = zip(*answers, strict=True)
        if problem := next(filter(None, problems), None):
            return f"vLLM says: {problem.replace(str(path), name).rstrip('.')}."
        if (nowhere := sorted(set(lost[0]).intersection(*lost))) and (whole or not any(used)):
            return f"vLLM finds no layer of the model for its {shorten(nowhere[0])}."
        return None

    async def unload(self, name: str, path: Path) -> None:
        """The engine takes its calls in order, so once it has answered, nothing earlier reads the path."""
        if self.lists(name, path):
            number = self._models.lora_requests[name].lora_int_id
            await self._models.unload_lora_adapter(UnloadLoRAAdapterRequest(lora_name=name))
            await self._engine.remove_lora(number)
        else:
            await self._engine.list_loras()

    def give_back_id(self) -> None:
        """vLLM counts one off for each unknown name, and keeps them in 32 bits. Call it before any await."""
        if len(self._models.lora_resolvers) == 1:  # Another resolver would still need it.
            self._models.lora_id_counter.dec()

    def drop_unused_locks(self) -> None:
        """vLLM keeps one for each name ever asked for. Whoever holds or awaits one keeps it alive."""
        locks = self._models.lora_resolver_lock
        for name in list(locks):
            if in_use := weakref.ref(locks.pop(name))():
                locks[name] = in_use


class _Named(msgspec.Struct):
    """A request's JSON. Decoding it into this builds nothing of the prompt."""

    model: str | None = None


@dataclass(eq=False)
class _Request:
    """One HTTP request. It has no names until its body has arrived."""

    began: float = field(default_factory=time.monotonic)
    names: set[str] = field(default_factory=set)


class Usage:
    """Which adapters the requests under way have named.

    vLLM tells a resolver only of the first request for a name. And it looks the name up twice for each
    request, around the prompt's rendering, so a request needs its adapter well before the engine has it.
    `admit` is awaited with each name before vLLM sees it, and `on_end` is called after the request.
    """

    def __init__(self, admit: Callable[[str], Awaitable[None]], on_end: Callable[[str], None]) -> None:
        self._requests: set[_Request] = set()
        self._admit, self._on_end = admit, on_end

    def has(self, name: str, before: float | None = None) -> bool:
        """With `before`, only requests that began earlier count."""
        return any(name in each.names and (before is None or each.began < before) for each in self._requests)

    @contextlib.contextmanager
    def watching(self, scope: Message, receive: Receive) -> Iterator[Receive]:
        """Around one request. The body is read only as vLLM reads it, and so after it has checked the key."""
        request, headers, chunks = _Request(), dict(scope["headers"]), list[bytes]()
        is_form = headers.get(b"content-type", b"").lower().startswith(b"multipart/")

        async def watched() -> Message:
            message = await receive()
            if message["type"] != "http.request":
                return message
            chunks.append(message.get("body", b""))
            named: list[str | None] = []
            if is_form:  # An upload may be large, so only its end is kept.
                data = b"".join(chunks)
                named = [name.decode(errors="replace") for name in _FORM_FIELD.findall(data)[-1:]]
                chunks[:] = [data[-_FORM_FIELD_BYTES:]]
            elif not message.get("more_body"):
                named = [_model_in(b"".join(chunks)), headers.get(_SAGEMAKER_HEADER, b"").decode("latin-1")]
                chunks.clear()
            for name in set(filter(None, named)) - request.names:
                await self._admit(name)
                request.names.add(name)
            return message

        self._requests.add(request)
        try:
            yield watched
        finally:
            self._requests.remove(request)
            for name in request.names:
                self._on_end(name)


def _model_in(body: bytes) -> str | None:
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(body, type=_Named).model
    with contextlib.suppress(ValueError, RecursionError):  # vLLM's parser also takes NaN and UTF-16.
        if isinstance(content := json.loads(body), dict) and isinstance(name := content.get("model"), str):
            return name
    return None
