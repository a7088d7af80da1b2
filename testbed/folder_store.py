"""A folder as a read-only S3 bucket. It sends ranges with sendfile, so over HTTP it costs almost no CPU.

with folder_server(root) as store:
    modelstage("fetch", store.uri(root / "llama"), dest, env=store.env)

It answers ListObjectsV2, HEAD and GET, and checks no signature. A file `KEY.head` is no object: it replaces
the first bytes of KEY, so that links to one large shard can have different headers.
"""

import contextlib
import email.utils
import os
import re
import socket
import ssl
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from testbed.process import ROOT, Process, wait_until
from testbed.tls import Certificate

BUCKET = "models"
HEAD = ".head"
TLS_BLOCK = 256 << 10


@dataclass(frozen=True)
class FolderStore:
    """A running server."""

    root: Path
    endpoint: str
    counter: socket.socket
    tls: Certificate | None
    name = "sendfile"

    @property
    def env(self) -> dict[str, str]:
        env = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
        env |= {"AWS_ACCESS_KEY_ID": "anyone", "AWS_SECRET_ACCESS_KEY": "never-checked"}
        return env | ({"AWS_CA_BUNDLE": str(self.tls.bundle)} if self.tls else {})

    def uri(self, path: Path) -> str:
        return f"s3://{BUCKET}/{path.relative_to(self.root)}"

    def bytes_sent(self) -> int:
        """Of all objects since the start. A range counts in full as soon as its answer begins."""
        self.counter.sendall(b"?")
        return int(self.counter.recv(64))


@contextlib.contextmanager
def folder_server(root: Path, tls: Certificate | None = None) -> Iterator[FolderStore]:
    """In a process of its own, so that its CPU time is nobody else's."""
    ours, theirs = socket.socketpair()
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        root,
        theirs.fileno(),
        *([tls.cert, tls.key] if tls else []),
    ]
    with ours, theirs, Process(command, cwd=ROOT, pass_fds=[theirs.fileno()]) as server:
        theirs.close()
        port = wait_until(lambda: server.result().stdout, process=server, what="the store to listen")
        yield FolderStore(root, f"{'https' if tls else 'http'}://127.0.0.1:{int(port)}", ours, tls)


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096  # Eight streamers open hundreds of connections at once.

    def __init__(self, root: Path, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.tls, self.sent, self.lock = root, tls, 0, threading.Lock()

    def finish_request(self, request: socket.socket, address: object) -> None:
        # A client may hang up at any time.
        with (
            contextlib.suppress(ConnectionError, ssl.SSLError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as connection,
        ):
            super().finish_request(connection, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path).removeprefix("/").partition("/")
        path = self.server.root / key
        if bucket != BUCKET:
            self._refuse(404, "NoSuchBucket")
        elif not key:
            self._list(dict(parse_qsl(url.query)))
        elif {"", ".."} & set(key.split("/")) or not _is_object(path):
            self._refuse(404, "NoSuchKey")
        else:
            self._get(path)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass

    def _list(self, query: Mapping[str, str]) -> None:
        """Everything, on one page."""
        root, prefix, delimiter = self.server.root, query.get("prefix", ""), query.get("delimiter")
        encode = quote if "encoding-type" in query else escape
        entries = {}
        for path in sorted(filter(_is_object, root.rglob("*")), key=str):
            if not (key := str(path.relative_to(root))).startswith(prefix):
                continue
            if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
                folder = key[: end + len(delimiter)]
                entries[folder] = f"<CommonPrefixes><Prefix>{encode(folder)}</Prefix></CommonPrefixes>"
            else:
                stat = path.stat()
                modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
                entries[key] = (
                    f"<Contents><Key>{encode(key)}</Key><LastModified>{modified}</LastModified>"
                    f"<ETag>{_etag(stat)}</ETag><Size>{stat.st_size}</Size></Contents>"
                )
        facts = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
        facts += "<EncodingType>url</EncodingType>" if encode is quote else ""
        self._xml(200, f"<ListBucketResult>{facts}{''.join(entries.values())}</ListBucketResult>")

    def _get(self, path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            headers = {
                "ETag": _etag(stat),
                "Last-Modified": email.utils.formatdate(stat.st_mtime, usegmt=True),
            }
            if self.headers.get("If-Match", headers["ETag"]).strip('"') != headers["ETag"].strip('"'):
                return self._refuse(412, "PreconditionFailed")
            start, end = 0, stat.st_size
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                start, end = int(wanted[1]), min(end, int(wanted[2] or end) + 1)
                if start >= end:
                    return self._refuse(416, "InvalidRange")
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
            self._begin(206 if wanted else 200, end - start, headers)
            if self.command == "GET":
                with self.server.lock:
                    self.server.sent += end - start
                head = Path(f"{path}{HEAD}")
                first = head.read_bytes()[start:end] if head.exists() else b""
                self.wfile.write(first)
                self._send(file, start + len(first), end)
        return None

    def _send(self, file: BinaryIO, start: int, end: int) -> None:
        if self.server.tls:  # socket.sendfile would fall back to blocks of 8 KiB.
            for at in range(start, end, TLS_BLOCK):
                self.connection.sendall(os.pread(file.fileno(), min(TLS_BLOCK, end - at), at))
        elif start < end:
            self.connection.sendfile(file, start, end - start)

    def _refuse(self, status: int, code: str) -> None:
        self._xml(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def _xml(self, status: int, text: str) -> None:
        self._begin(status, len(body := text.encode()), {"Content-Type": "application/xml"})
        if self.command == "GET":
            self.wfile.write(body)

    def _begin(self, status: int, length: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()


def _is_object(path: Path) -> bool:
    return path.is_file() and path.suffix != HEAD


def _etag(stat: os.stat_result) -> str:
    """In the form of a multipart upload's, which no client takes for an MD5."""
    return f'"{stat.st_mtime_ns:016x}{stat.st_size:016x}-1"'


def main(root: str, counter: str, *certificate: str) -> None:
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*certificate)
    server = _Server(Path(root), tls)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    # The socket closes when the parent ends, however it ends.
    with socket.socket(fileno=int(counter)) as parent:
        while parent.recv(1):
            parent.sendall(b"%d" % server.sent)


if __name__ == "__main__":
    main(*sys.argv[1:])
