"""A namespace of its own for each test, and a MinIO that its pods reach over TLS with a private CA."""

import contextlib
import importlib.metadata
import re
import secrets
import signal
from pathlib import Path

import pytest
from botocore.exceptions import BotoCoreError, ClientError

from testbed.models import smollm2
from testbed.process import Process, free_port, modelstage, wait_until
from testbed.signatures import key_pair
from testbed.stores import Credentials, Store, program
from testbed.tls import Authority
from tests.cluster.kube import Namespace, run
from tests.cluster.settings import MODEL, Images, Published, setting

CRDS = [
    "leaderworkerset.x-k8s.io_leaderworkersets",
    "monitoring.coreos.com_podmonitors",
    "monitoring.coreos.com_prometheusrules",
    "ray.io_rayjobs",
    "ray.io_rayservices",
    "serving.kserve.io_clusterstoragecontainers",
    "serving.kserve.io_inferenceservices",
    "serving.kserve.io_servingruntimes",
]


@pytest.fixture(scope="session")
def version():
    return importlib.metadata.version("modelstage")


@pytest.fixture(scope="session")
def images():
    return Images(setting("CLUSTER_FETCHER_IMAGE"), setting("CLUSTER_SERVER_IMAGE"))


@pytest.fixture(scope="session")
def _crds():
    """Adds those that the cluster lacks, and removes only those again."""
    with contextlib.ExitStack() as stack:
        for stem in CRDS:
            group, plural = stem.split("_")
            crd = f"crd/{plural}.{group}"
            if not run("kubectl", "get", crd, "--ignore-not-found"):
                run("kubectl", "create", "--filename", Path(setting("CLUSTER_CRD_DIR"), f"{stem}.yaml"))
                stack.callback(run, "kubectl", "delete", crd, "--wait=false")
                wait_until(lambda crd=crd: "Established" in run("kubectl", "get", crd, "--output=yaml"), 30)
        yield


@pytest.fixture(scope="session")
def cluster_store(tmp_path_factory):
    host, port, home = setting("CLUSTER_STORE_HOST"), free_port(), tmp_path_factory.mktemp("minio")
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


@pytest.fixture(scope="session")
def published(cluster_store, tmp_path_factory):
    """Shared, so leave it as it is."""
    private, public = key_pair(tmp_path_factory.mktemp("keys"))
    uri = cluster_store.bucket("models").uri(MODEL)
    result = modelstage("push", smollm2(), uri, "--sign-key", private, env=cluster_store.env, timeout=180)
    assert result.code == 0, result
    return Published(
        uri, re.search("--expect-digest[ =](sha256:[0-9a-f]{64})", result.stdout)[1], public.read_text()
    )


@pytest.fixture(scope="session")
def model_uri(published):
    return published.uri


@pytest.fixture(scope="session")
def new_namespace(_crds, cluster_store):
    @contextlib.contextmanager
    def new_namespace():
        namespace = Namespace(f"modelstage-test-{secrets.token_hex(3)}")
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        metadata = {"name": namespace.name, "labels": labels}
        namespace.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            namespace.secret(
                "s3-credentials", cluster_store.credentials.env | {"AWS_ENDPOINT_URL": cluster_store.endpoint}
            )
            namespace.config_map("store-ca", {"ca.crt": cluster_store.ca_bundle.read_text()})
            wait_until(lambda: namespace.kubectl("get", "serviceaccount/default", "--ignore-not-found"), 30)
            yield namespace
        finally:
            run("kubectl", "delete", "namespace", namespace.name, "--wait=false")

    return new_namespace


@pytest.fixture
def namespace(new_namespace):
    """Under Pod Security `restricted`, with the Secret `s3-credentials` and the ConfigMap `store-ca`."""
    with new_namespace() as namespace:
        yield namespace
