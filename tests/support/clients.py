"""Clients that misbehave on a status port of the test's own."""

import contextlib
import resource
import socket
from collections.abc import Iterator

TOKEN = "a-clients-own-token"
_MALFORMED = [
    f"GET /healthz HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}{'x' * 20_000}\r\n\r\n",
    f"GET /{TOKEN}{'x' * 20_000} HTTP/1.1\r\nHost: x\r\n\r\n",
    f"GET /healthz HTTP/1.1\r\nHost: x\r\n{TOKEN}\r\n\r\n",
    f"GET http://x:{TOKEN}/ HTTP/1.1\r\nHost: x\r\n\r\n",
    f"GET http://[{TOKEN}/ HTTP/1.1\r\nHost: x\r\n\r\n",
    f"POST /status HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n{TOKEN}\r\n",
    f"GET /status HTTP/1.1\r\nHost: x\r\nContent-Encoding: gzip\r\nContent-Length: 19\r\n\r\n{TOKEN}",
    f"\x16\x03\x01{TOKEN}\r\n\r\n",
]


def with_file_limit(limit: int, command: list[object]) -> list[object]:
    """The hard limit too, so that the command cannot raise it."""
    return ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "-", *command]


def send_malformed_requests(port: int) -> None:
    for request in _MALFORMED:
        with socket.create_connection(("127.0.0.1", port), timeout=1) as client:
            client.sendall(request.encode())
            with contextlib.suppress(OSError):
                client.recv(1)


@contextlib.contextmanager
def half_sent_requests(port: int, count: int) -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as cleanup:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(count):
            client = cleanup.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
            with contextlib.suppress(ConnectionError):  # It may have been closed already.
                client.sendall(f"GET /healthz HTTP/1.1\r\nAuthorization: {TOKEN}".encode())
        yield
