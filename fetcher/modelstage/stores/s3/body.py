"""The body of a PUT: sent from the caller's buffer, watched as it leaves, and not hashed for signing."""

from collections.abc import Callable
from typing import Any, NoReturn

from aiohttp.abc import AbstractStreamWriter
from aiohttp.payload import Payload
from botocore.config import Config

from modelstage.system.sizes import KIB

_SLICE = 256 * KIB
_UNSIGNED = Config(s3={"payload_signing_enabled": False})


class Body(Payload):
    """botocore passes it on to aiohttp as it is. `on_sent` is told how far it has got."""

    def __init__(self, data: memoryview, on_sent: Callable[[int], None]) -> None:
        super().__init__(data)
        self._size = len(data)
        self._on_sent = on_sent

    async def write(self, writer: AbstractStreamWriter) -> None:
        for start in range(0, len(self._value), _SLICE):
            await writer.write(self._value[start : start + _SLICE])
            self._on_sent(start)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    def read(self, *_: int) -> NoReturn:
        """botocore takes only what looks like a file, but has no reason to use it as one."""
        raise NotImplementedError

    seek = read


def send_body_at_once(request: Any, **_: Any) -> None:
    """aiohttp would wait without end for the "100 Continue" that some proxies never pass on."""
    del request.headers["Expect"]


def leave_payload_unsigned(request: Any, **_: Any) -> None:
    """The signature covers the header with the body's checksum. A second SHA-256 would halve the speed."""
    if isinstance(request.data, Body):
        request.context["client_config"] = request.context["client_config"].merge(_UNSIGNED)
