"""A MinIO that pods reach over TLS with a private CA."""

import contextlib
import secrets
import signal
from collections.abc import Iterator
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from testbed.process import Process, free_port, wait_until
from testbed.stores import Credentials, Store, program
from testbed.tls import Authority
from tests.cluster.kube import Namespace
from tests.cluster.settings import setting


@contextlib.contextmanager
def minio_for_pods(home: Path) -> Iterator[Store]:
    host, port = setting("CLUSTER_STORE_HOST"), free_port()
    tls = Authority(home).issue([host])
    # Others may be able to reach this address.
    root = Credentials("cluster-tests", secrets.token_hex(16))
    store = Store("minio", f"https://{host}:{port}", ca_bundle=tls.bundle, credentials=root)
    env = {"MINIO_ROOT_USER": root.access_key, "MINIO_ROOT_PASSWORD": root.secret_key, "HOME": str(home)}
    env |= {"MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_UPDATE": "off"}
    command = [program("minio"), "server", "--address", f"{host}:{port}", "--certs-dir", tls.cert.parent]

    def writable():
        with contextlib.suppress(BotoCoreError, ClientError):
            store.bucket().put("probe", b"probe")
            return True

    with Process([*command, home / "data"], env=env) as server:
        wait_until(writable, 90, process=server, what="MinIO to start")
        yield store
        server.stop(signal.SIGKILL)


def connect(namespace: Namespace, store: Store) -> None:
    namespace.secret("s3-credentials", store.credentials.env | {"AWS_ENDPOINT_URL": store.endpoint})
    namespace.config_map("store-ca", {"ca.crt": store.ca_bundle.read_text()})
