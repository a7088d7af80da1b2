"""Which adapters the requests under way have named.

vLLM tells a resolver only of the first request for a name. And it looks the name up twice for each request,
with the prompt's rendering in between, so a request needs its adapter well before the engine has it.
"""

import contextlib
import json
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import msgspec

from modelstage_vllm.engine.asgi import Message, Receive

_SAGEMAKER_HEADER = b"x-amzn-sagemaker-adapter-identifier"
_FORM_FIELD = re.compile(rb'name="?model"?(?:\r\n[^\r]{1,200}){0,4}\r\n\r\n([^\r]{1,512})\r\n')
_FORM_FIELD_BYTES = 2048


class _Named(msgspec.Struct):
    """A request's JSON. Decoding it into this builds nothing of the prompt."""

    model: str | None = None


@dataclass(eq=False)
class _Request:
    """One HTTP request. It has no names until its body has arrived."""

    began: float = field(default_factory=time.monotonic)
    names: set[str] = field(default_factory=set)


class Usage:
    """`admit` is awaited with each name before vLLM sees it, and `on_end` is called after the request."""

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
