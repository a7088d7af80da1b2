"""Clients that stream answers from a namespace's pods while these are deleted."""

import contextlib
import json
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.cluster.kube import Namespace, tunnel

# How long they go on using a pod after its deletion, as a proxy does that has not yet heard of it.
LAG_SECONDS = 2
SHORT = 4


@dataclass(frozen=True)
class Answer:
    pod: str
    asked: int
    received: int | str
    """The tokens of a stream that ended properly, or else what went wrong."""
    began: float
    ended: float


class Clients:
    """They ask the oldest pod that a Service would list, since the cluster may have no Services."""

    def __init__(self, namespace: Namespace, api_server: str, key: str | None) -> None:
        self._pods = f"{api_server}/api/v1/namespaces/{namespace.name}/pods"
        self._namespace, self._key = namespace, key
        self._ready: list[str] = []
        self._ports: dict[str, str] = {}
        self._opening = threading.Lock()
        self.tunnels = contextlib.ExitStack()
        self.stop = threading.Event()
        self.deleted: dict[str, float] = {}
        self.gone: dict[str, float] = {}
        self.answers: list[Answer] = []

    def watch(self) -> None:
        while not self.stop.wait(0.2):
            with urllib.request.urlopen(self._pods, timeout=30) as response:
                pods = json.load(response)["items"]
            now, ready = time.monotonic(), []
            for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
                name = pod["metadata"]["name"]
                if "deletionTimestamp" in pod["metadata"]:
                    if now < self.deleted.setdefault(name, now) + LAG_SECONDS:
                        ready.append(name)
                elif any(
                    c["type"] == "Ready" and c["status"] == "True"
                    for c in pod["status"].get("conditions", [])
                ):
                    ready.append(name)
            self._ready = ready
            for name in self.deleted.keys() - {pod["metadata"]["name"] for pod in pods}:
                self.gone.setdefault(name, now)

    def keep_asking(self, tokens: int) -> None:
        while not self.stop.wait(0.05):
            for pod in self._ready[:1]:
                self.ask(pod, tokens)

    def _url_of(self, pod: str) -> str:
        """Most clusters' pods cannot be reached from outside, and the API server's proxy drops the key."""
        with self._opening:
            if pod not in self._ports:
                forward = tunnel("--namespace", self._namespace.name, "port-forward", pod, ":8000")
                self._ports[pod] = self.tunnels.enter_context(forward)
            return self._ports[pod]

    def ask(self, pod: str, tokens: int) -> None:
        body = {
            "prompt": "Once",
            "max_tokens": tokens,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
        }
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        url = f"{self._url_of(pod)}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        began = time.monotonic()
        try:
            with urllib.request.urlopen(request, timeout=300) as response:
                *events, last = response.read().decode().split("\n\n")[:-1]
            assert last == "data: [DONE]", last
            received = sum(len(json.loads(event[6:])["choices"][0]["token_ids"]) for event in events)
        except Exception as error:
            received = repr(error)
        self.answers.append(Answer(pod, tokens, received, began, time.monotonic()))


@contextlib.contextmanager
def load_on(
    namespace: Namespace, count: int, key: str | None = None
) -> Iterator[tuple[Clients, ThreadPoolExecutor]]:
    """Each client asks for one short answer after another."""
    with tunnel("proxy", "--port=0") as api_server:
        clients = Clients(namespace, api_server, key)
        with clients.tunnels, ThreadPoolExecutor(8) as pool:
            work = [
                pool.submit(clients.watch),
                *(pool.submit(clients.keep_asking, SHORT) for _ in range(count)),
            ]
            try:
                yield clients, pool
            finally:
                clients.stop.set()
            for each in work:
                each.result()
