"""A mock of the services that hand a pod its credentials. What it hands out, a real MinIO accepts.

with CredentialService(minio, tmp_path) as sts:
    env = {"AWS_ENDPOINT_URL": minio.endpoint, "AWS_DEFAULT_REGION": minio.region}
    modelstage("fetch", uri, dest, env=env | sts.web_identity_env)  # or sts.container_env
    assert sts.requests[0].kind == "web_identity"
    sts.rotate()  # MinIO refuses all that was handed out; the next request gets keys that work
"""

import datetime
import json
import secrets
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl

from testbed.stores import Credentials, Store
from tests.support.accounts import Policy, create_session, create_user, revoke


@dataclass(frozen=True)
class CredentialRequest:
    """`kind` is web_identity or container. `issued` is None if the token was refused."""

    kind: str
    token: str
    issued: Credentials | None


class CredentialService:
    """STS's AssumeRoleWithWebIdentity (POST) and the container credentials endpoint (GET) on one port.

    Only `token`, which is also in `token_file`, is accepted; assign another to have clients refused.
    `lifetime` is the expiry in seconds that answers claim: botocore asks again once less than 15 minutes
    are left. The credentials really stop working only at rotate().

    STS makes new keys for each request. The container endpoint has its keys at hand, as a node's agent does:
    botocore gives it two seconds, which a call to MinIO on a busy machine can exceed.
    """

    def __init__(
        self, minio: Store, directory: Path, *, policy: Policy | None = None, lifetime: float = 3600
    ) -> None:
        self.lifetime = lifetime
        self.requests: list[CredentialRequest] = []
        self.token = secrets.token_hex(16)
        self.token_file = directory / f"token-{secrets.token_hex(4)}"
        self.token_file.write_text(self.token)
        self._minio, self._policy = minio, policy
        self._lock = threading.Lock()
        self._user = create_user(minio, policy)
        self._at_hand = create_session(minio, self._user)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def web_identity_env(self) -> dict[str, str]:
        """The variables that IRSA gives a pod, with STS pointed here."""
        return {
            "AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/model-reader",
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(self.token_file),
            "AWS_ENDPOINT_URL_STS": self.endpoint,
        }

    @property
    def container_env(self) -> dict[str, str]:
        """The variables that EKS Pod Identity and ECS give a container."""
        return {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.endpoint}/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(self.token_file),
        }

    def rotate(self) -> None:
        """Make everything handed out so far stop working."""
        successor = create_user(self._minio, self._policy)
        self._at_hand = create_session(self._minio, successor)
        with self._lock:
            revoke(self._minio, self._user)
            self._user = successor

    def issue(self, kind: str, token: str) -> dict[str, str] | None:
        issued = self._keys(kind) if token == self.token else None
        self.requests.append(CredentialRequest(kind, token, issued))
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=self.lifetime)
        return issued and {
            "AccessKeyId": issued.access_key,
            "SecretAccessKey": issued.secret_key,
            "Token" if kind == "container" else "SessionToken": issued.token,
            "Expiration": expiry.strftime("%Y-%m-%dT%H:%M:%SZ"),
        }

    def _keys(self, kind: str) -> Credentials:
        if kind == "container":
            return self._at_hand
        with self._lock:
            return create_session(self._minio, self._user)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        fields = self.server.service.issue("container", self.headers.get("Authorization", ""))
        self._answer(200 if fields else 401, "application/json", json.dumps(fields or {"code": "BadToken"}))

    def do_POST(self) -> None:
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        fields = self.server.service.issue("web_identity", form.get("WebIdentityToken", ""))
        if not fields:
            error = "<Code>AccessDenied</Code><Message>Not authorized to assume this role</Message>"
            self._answer(403, "text/xml", f"<ErrorResponse><Error>{error}</Error></ErrorResponse>")
            return
        body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
            body = f"<{tag}>{body}</{tag}>"
        self._answer(200, "text/xml", body)

    def _answer(self, status: int, content_type: str, body: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        """`requests` is the log."""
