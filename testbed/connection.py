"""One client connection of the relay: reads requests, asks the store, and sends the answers on."""

import contextlib
import copy
import http.client
import io
import socket
import ssl
import struct
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import BinaryIO
from urllib.parse import urlsplit

from testbed.exchange import Exchange, Request
from testbed.link import Link
from testbed.stores import Store

# The relay frames each body itself, on both of its sides.
FRAMING = {"connection", "content-length", "expect", "keep-alive", "transfer-encoding"}
REASONS = {status.value: status.phrase for status in HTTPStatus}


class Connection:
    """`admit` logs an exchange, applies the faults to it, and returns the link that it travels on."""

    def __init__(self, client: socket.socket, store: Store, admit: Callable[[Exchange], Link]) -> None:
        self._client = client
        self._reader = client.makefile("rb")
        self._admit = admit
        address = urlsplit(store.endpoint).netloc
        if store.ca_bundle:
            context = ssl.create_default_context(cafile=store.ca_bundle)
            self._upstream = http.client.HTTPSConnection(address, context=context)
        else:
            self._upstream = http.client.HTTPConnection(address)

    def serve(self) -> None:
        """Return when the connection is to be closed."""
        with self._reader, contextlib.closing(self._upstream):
            while (request := self._read_request()) and self._answer(request):
                if request.headers.get("Connection", "").lower() == "close":
                    return

    def _read_request(self) -> Request | None:
        first = self._reader.peek(1)[:1]
        if not first.isalpha():
            if first:
                # A TLS handshake on a plain port. Real servers answer it like this.
                self._client.sendall(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
            return None
        method, target, _ = self._reader.readline().decode("latin-1").split(" ", 2)
        headers = http.client.parse_headers(self._reader)
        if headers.get("Expect", "").lower() == "100-continue":
            self._client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if "chunked" in headers.get("Transfer-Encoding", ""):
            body = bytearray()
            while size := int(self._reader.readline().split(b";")[0], 16):
                body += self._reader.read(size + 2)[:-2]
            http.client.parse_headers(self._reader)
            return Request(method, target, headers, bytes(body))
        return Request(method, target, headers, self._reader.read(int(headers.get("Content-Length", 0))))

    def _answer(self, request: Request) -> bool:
        """Returns whether the connection can carry another request."""
        exchange = Exchange(request, request.target, copy.deepcopy(request.headers))
        link = self._admit(exchange)
        link.round_trip()
        if exchange.reset:
            self._reset_on_close()
            return False
        if exchange.answer:
            status, canned, content = exchange.answer
            headers, body, length = list(canned.items()), io.BytesIO(content), len(content)
        else:
            body = self._forward(exchange)
            status, headers, length = body.status, body.getheaders(), body.getheader("Content-Length")
            if request.method != "HEAD" and (length is None or exchange.edit_body):
                content = (exchange.edit_body or bytes)(body.read())
                body, length = io.BytesIO(content), len(content)

        replaced = FRAMING | {name.lower() for name in exchange.response_headers}
        headers = [(name, value) for name, value in headers if name.lower() not in replaced]
        headers += ({"Content-Length": length} | exchange.response_headers).items()
        lines = [f"HTTP/1.1 {status} {REASONS.get(status, 'Unknown')}"]
        lines += [f"{name}: {value}" for name, value in headers if value is not None]
        request.status = status
        self._client.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))
        with body:
            return request.method == "HEAD" or self._send_body(exchange, body, int(length), link)

    def _forward(self, exchange: Exchange) -> http.client.HTTPResponse:
        request, upstream = exchange.request, self._upstream
        reused = upstream.sock is not None
        try:
            # The client's Host header goes on unchanged, so that its signature stays valid.
            upstream.putrequest(request.method, exchange.target, skip_host=True, skip_accept_encoding=True)
            for name, value in exchange.headers.items():
                if name.lower() not in FRAMING:
                    upstream.putheader(name, value)
            if request.body or "Content-Length" in exchange.headers:
                upstream.putheader("Content-Length", len(request.body))
            upstream.endheaders(request.body)
            return upstream.getresponse()
        except ConnectionError:
            upstream.close()
            if not reused:
                raise
            # The store had closed an idle connection.
            return self._forward(exchange)

    def _send_body(self, exchange: Exchange, body: BinaryIO, length: int, link: Link) -> bool:
        request = exchange.request
        good = length if exchange.good_bytes is None else min(length, exchange.good_bytes)
        self._copy(request, body, good, link)
        if good == length:
            return True
        if exchange.then == "trickle":
            self._copy(request, body, length, Link(exchange.trickle_rate))
            return True
        if exchange.then == "stall":
            self._reader.read()
        elif exchange.then == "reset":
            # A reset discards what the client has not read yet.
            time.sleep(0.05)
            self._reset_on_close()
        return False

    def _copy(self, request: Request, body: BinaryIO, until: int, link: Link) -> None:
        buffer = memoryview(bytearray(min(link.piece_size, until)))
        while request.sent < until:
            size = body.readinto(buffer[: until - request.sent])
            if not size:
                raise ConnectionError("The store cut the body short.")
            link.carry(size)
            # Counted first, so that the log is complete by the time the client has its last byte.
            request.sent += size
            self._client.sendall(buffer[:size])

    def _reset_on_close(self) -> None:
        self._client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
