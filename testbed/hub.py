"""A small Hugging Face Hub on loopback. As on the real one, large files come from a second host.

with Hub() as hub:
    commit = hub.commit("org/name", checkpoint())
    modelstage("push", "hf://org/name", bucket.uri("m"), env=bucket.store.env | hub.env)
"""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import quote, unquote

from testbed.exchange import Request

TOKEN = "hf_throwAwayToken"
Answer = tuple[int, dict[str, str], bytes]
_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?")


@dataclass
class Repository:
    """`refs` maps names to commits. A gated one shows its files to all, but gives them only for TOKEN."""

    commits: dict[str, Mapping[str, bytes]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)
    gated: bool = False


class Hub:
    """`edit` may replace any answer. One whose Content-Length is too large ends with a closed connection."""

    def __init__(self) -> None:
        self.repositories: dict[str, Repository] = {}
        self.requests: list[Request] = []
        self.cdn_requests: list[Request] = []
        self.edit: Callable[[Request, Answer], Answer] = lambda _, answer: answer
        self._large: dict[str, bytes] = {}
        self._servers = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.endpoint = self._listen(self._answer, self.requests)
        self._cdn = self._listen(
            lambda request: _ranged(request, self._large[request.path[1:]]), self.cdn_requests
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._servers.close()

    @property
    def env(self) -> dict[str, str | None]:
        """They also keep the user's own token away from it."""
        unset = dict.fromkeys(
            ["HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HOME", "HF_HUB_OFFLINE"]
        )
        return unset | {"HF_ENDPOINT": self.endpoint, "HF_HUB_DISABLE_TELEMETRY": "1"}

    def commit(self, name: str, files: Mapping[str, bytes], ref: str = "main", *, gated: bool = False) -> str:
        repository = self.repositories.setdefault(name, Repository(gated=gated))
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit], repository.refs[ref] = dict(files), commit
        return commit

    def _answer(self, request: Request) -> Answer:
        if not (route := _ROUTE.fullmatch(request.target.partition("?")[0])):
            return 404, {}, b""
        name, action, revision, path = (unquote(group or "") for group in route.groups())
        if not (repository := self.repositories.get(name)):
            return (404 if "Authorization" in request.headers else 401), {"X-Error-Code": "RepoNotFound"}, b""
        commit = repository.refs.get(revision or "main", revision)
        if (files := repository.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "tree":
            return 200, {}, json.dumps([_entry(*item) for item in files.items()]).encode()
        if action != "resolve":
            return 200, {}, json.dumps({"id": name, "sha": commit}).encode()
        if repository.gated and request.headers["Authorization"] != f"Bearer {TOKEN}":
            return (403 if "Authorization" in request.headers else 401), {"X-Error-Code": "GatedRepo"}, b""
        if not path.endswith(".safetensors"):
            return _ranged(request, files[path])
        self._large[f"{commit}/{path}"] = files[path]
        if "xet-fileinfo" in request.headers.get("Accept", ""):
            return 200, {"X-Repo-Commit": commit}, b"{}"
        location = f"{self._cdn}/{commit}/{quote(path)}?Signature=for-an-hour"
        return 302, {"Location": location, "X-Repo-Commit": commit}, b""

    def _listen(self, answer: Callable[[Request], Answer], log: list[Request]) -> str:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self) -> None:
                log.append(request := Request(self.command, self.path, self.headers))
                status, headers, body = hub.edit(request, answer(request))
                self.close_connection = "Content-Length" in headers
                self.send_response(status)
                for name, value in ({"Content-Length": str(len(body))} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def handle(self) -> None:
                with contextlib.suppress(ConnectionError):  # Clients hang up whenever they like.
                    super().handle()

            def log_message(self, *_: object) -> None:
                pass

        server = self._servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"


def _entry(path: str, data: bytes) -> dict[str, object]:
    entry = {"type": "file", "path": path, "size": len(data)}
    if path.endswith(".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        data = b"the pointer"
    return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}


def _ranged(request: Request, data: bytes) -> Answer:
    if not request.range:
        return 200, {}, data
    first, last = request.range
    return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
