"""One request through the relay: its log record, and what faults have decided about its answer."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from urllib.parse import parse_qsl, unquote


@dataclass(eq=False)
class Request:
    """A line of the relay's log. `headers` are as the client sent them, and ignore case.

    It is logged on arrival. `status` stays None if no answer was begun; `sent` counts body bytes so far.
    """

    method: str
    target: str
    headers: Message = field(repr=False)
    body: bytes = field(default=b"", repr=False)
    status: int | None = None
    sent: int = 0
    faulted: bool = False
    time: float = field(default_factory=time.monotonic, repr=False)

    @property
    def path(self) -> str:
        """Decoded, and without the query: /BUCKET/KEY for a path-style request."""
        return unquote(self.target.partition("?")[0])

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def range(self) -> tuple[int, int | None] | None:
        """First and last byte asked for, both inclusive. The last is None in `bytes=N-`."""
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        return (int(match[1]), int(match[2]) if match[2] else None) if match else None

    @property
    def access_key(self) -> str | None:
        """The key that signed the request, or None if it is anonymous."""
        match = re.search(r"Credential=([^/]+)/", self.headers.get("Authorization", ""))
        return match[1] if match else None


@dataclass
class Exchange:
    """What a fault may change. `target` and `headers` are what the store will be sent."""

    request: Request
    target: str
    headers: Message
    # Status, headers and body to answer with, in place of asking the store.
    answer: tuple[int, dict[str, str], bytes] | None = None
    reset: bool = False
    # None removes a header.
    response_headers: dict[str, str | None] = field(default_factory=dict)
    edit_body: Callable[[bytes], bytes] | None = None
    # After this many bytes of the body, `then` happens: cut, reset, stall or trickle.
    good_bytes: int | None = None
    then: str = ""
    trickle_rate: float = 0
