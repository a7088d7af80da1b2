"""An HTTP/1.1 relay on loopback before a real store: it logs, delays and breaks what passes through.

with Relay(minio) as relay:
    rule = relay.inject(faults.error(503), when=faults.reads("config.json"), times=2)
    modelstage("fetch", uri, dest, env=relay.env)
    assert rule.hits == 2 and relay.requests[-1].status == 200

See faults.py for the faults, exchange.py for the log's records, and relay_process.py for measurements.
"""

import contextlib
import dataclasses
import http.client
import socket
import threading
import time
from typing import Self

from testbed.connection import Connection
from testbed.exchange import Exchange, Request
from testbed.faults import Fault, Predicate
from testbed.link import Link
from testbed.process import free_port
from testbed.stores import Store
from testbed.tls import Certificate


@dataclasses.dataclass(eq=False)
class Rule:
    """An injected fault. `hits` counts the requests that it was applied to."""

    fault: Fault
    when: Predicate | None
    skip: int
    times: int | None
    seconds: float | None
    hits: int = 0
    first_hit: float | None = None

    def claims(self, request: Request) -> bool:
        if self.hits == self.times or (self.when and not self.when(request)):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.first_hit = self.first_hit or request.time
        if self.seconds is not None and request.time - self.first_hit > self.seconds:
            return False
        self.hits += 1
        return True


class Relay:
    """Listens inside its `with` block. `link` may be assigned, and `requests` cleared, at any time."""

    def __init__(
        self, store: Store, *, link: Link | None = None, tls: Certificate | None = None, port: int = 0
    ) -> None:
        self.store = store
        self.link = link or Link()
        self.port = port or free_port()
        self.requests: list[Request] = []
        self._rules: list[Rule] = []
        self._lock = threading.RLock()
        self._listener: socket.socket | None = None
        self._clients: set[socket.socket] = set()
        self._comeback: threading.Timer | None = None
        self.use_tls(tls)

    @property
    def endpoint(self) -> str:
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def front(self) -> Store:
        """The store as it is reached through the relay."""
        return dataclasses.replace(self.store, endpoint=self.endpoint, ca_bundle=self._bundle)

    @property
    def env(self) -> dict[str, str]:
        """The store's variables, pointed at the relay. With TLS they trust it, through AWS_CA_BUNDLE."""
        return self.front.env

    def inject(
        self,
        fault: Fault,
        *,
        when: Predicate | None = None,
        skip: int = 0,
        times: int | None = None,
        seconds: float | None = None,
    ) -> Rule:
        """Apply `fault` to the requests that `when` chooses (default: all), but for the first `skip`.

        It ends after `times` requests, or `seconds` after its first one, or at heal(). Rules apply in the
        order given, until one answers or resets.
        """
        rule = Rule(fault, when, skip, times, seconds)
        self._rules = [*self._rules, rule]
        return rule

    def heal(self, rule: Rule | None = None) -> None:
        """End one rule, or all. Bodies that are already stalled or trickling stay so."""
        self._rules = [other for other in self._rules if rule and other is not rule]

    def bytes_sent(self, when: Predicate | None = None) -> int:
        """Body bytes sent in answer to the logged requests that `when` chooses."""
        return sum(request.sent for request in list(self.requests) if not when or when(request))

    def use_tls(self, certificate: Certificate | None) -> None:
        """Present `certificate` from now on, or speak plain HTTP. Open connections are dropped."""
        self._tls = certificate and certificate.server_context()
        self._bundle = certificate and certificate.bundle
        self._drop_clients()

    def down(self, seconds: float | None = None) -> None:
        """Drop all connections and refuse new ones, until up() or for `seconds`. Returns at once."""
        with self._lock:
            if self._comeback:
                self._comeback.cancel()
            if self._listener:
                # Unlike close(), this wakes the thread that is blocked in accept().
                self._listener.shutdown(socket.SHUT_RDWR)
                self._listener.close()
                self._listener = None
            self._drop_clients()
            if seconds is not None:
                self._comeback = threading.Timer(seconds, self.up)
                self._comeback.daemon = True
                self._comeback.start()

    def up(self) -> None:
        """Listen again, on the same port."""
        with self._lock:
            if not self._listener:
                self._listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
                threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def __enter__(self) -> Self:
        self.up()
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def _drop_clients(self) -> None:
        with self._lock:
            for client in self._clients:
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                with self._lock:
                    if listener is not self._listener:
                        client.close()
                        return
                    self._clients.add(client)
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        # Clients hang up whenever they like, also in the middle of a request.
        with client, contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            try:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                time.sleep(self.link.latency * (2 if self._tls else 1))
                if self._tls and client.recv(1, socket.MSG_PEEK).isalpha():
                    client.recv(1 << 16)
                    client.sendall(PLAIN_HTTP_REFUSED)
                    return
                # TLS takes over its socket, so it gets a copy: the original is what down() shuts.
                own = client.dup()
                with self._tls.wrap_socket(own, server_side=True) if self._tls else own as stream:
                    Connection(stream, self.store, self._admit).serve()
            finally:
                with self._lock:
                    self._clients.discard(client)

    def _admit(self, exchange: Exchange) -> Link:
        self.requests.append(exchange.request)
        for rule in self._rules:
            with self._lock:
                claimed = rule.claims(exchange.request)
            if claimed:
                exchange.request.faulted = True
                rule.fault(exchange)
            if exchange.answer or exchange.reset:
                break
        return self.link


# What MinIO, like any Go server, says on its TLS port.
PLAIN_HTTP_REFUSED = b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n"
