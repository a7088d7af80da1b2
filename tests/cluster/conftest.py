"""A namespace of its own for each test, and a MinIO that its pods reach over TLS with a private CA."""

import contextlib
import importlib.metadata
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

import pytest

from testbed.models import smollm2
from testbed.process import modelstage, wait_until
from testbed.signatures import key_pair
from tests.cluster.kube import Namespace, eventually, run
from tests.cluster.pods import Pod
from tests.cluster.prometheus import Prometheus, prometheus_for
from tests.cluster.settings import (
    API_KEY,
    ENGINE_ENV,
    MODEL,
    ONE_THREAD,
    RELEASE_FLAGS,
    WARM_CACHE,
    Images,
    Published,
    chart_values,
    setting,
)
from tests.cluster.store import connect, minio_for_pods
from tests.cluster.values import OPT_INS

CRDS = [
    "gateway.networking.k8s.io_httproutes",
    "keda.sh_scaledobjects",
    "leaderworkerset.x-k8s.io_leaderworkersets",
    "monitoring.coreos.com_podmonitors",
    "monitoring.coreos.com_prometheusrules",
    "ray.io_rayjobs",
    "ray.io_rayservices",
    "serving.kserve.io_clusterstoragecontainers",
    "serving.kserve.io_inferenceservices",
    "serving.kserve.io_servingruntimes",
]


@dataclass(frozen=True)
class Release:
    pod: Pod
    prometheus: Prometheus


def pytest_collection_modifyitems(items):
    """The tests that share the release come last, since it keeps the node busy. The rollout ends its pod."""
    items.sort(key=lambda item: tuple(name in item.fixturenames for name in ("release", "rollout")))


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
    with minio_for_pods(tmp_path_factory.mktemp("minio")) as store:
        yield store


@pytest.fixture(scope="session")
def published(cluster_store, tmp_path_factory):
    """Shared, so leave it as it is."""
    private, public = key_pair(tmp_path_factory.mktemp("keys"))
    uri = cluster_store.bucket("models").uri(MODEL)
    result = modelstage("push", smollm2(), uri, "--sign-key", private, env=cluster_store.env, timeout=180)
    assert result.code == 0, result
    digest = re.search("--expect-digest[ =](sha256:[0-9a-f]{64})", result.stdout)[1]
    return Published(uri, digest, public.read_text(), private.read_text())


@pytest.fixture(scope="session")
def model_uri(published):
    return published.uri


@pytest.fixture(scope="session")
def new_namespace(_crds, cluster_store):
    @contextlib.contextmanager
    def new_namespace(level="restricted"):
        namespace = Namespace(f"modelstage-test-{secrets.token_hex(3)}")
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        metadata = {"name": namespace.name, "labels": labels}
        namespace.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            connect(namespace, cluster_store)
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


@pytest.fixture(scope="session")
def release(new_namespace, images, published, tmp_path_factory):
    """One `helm install` with a digest, a signature and a signed warm cache, and its monitored server."""
    with new_namespace() as namespace:
        namespace.secret("api", {"api-key": API_KEY})
        namespace.secret("signing", {"key.pem": published.private_key})
        _, retired = key_pair(tmp_path_factory.mktemp("retired"))
        namespace.config_map("keys", {"retired.pub": retired.read_text()})
        trusted = [{"configMap": "keys", "key": "retired.pub"}, {"pem": published.public_key}]
        changes = {
            "model": {"expectDigest": published.digest, "signedBy": trusted},
            "server": {"apiKey": {"secret": "api"}, "extraArgs": RELEASE_FLAGS},
            "warmCache": WARM_CACHE | {"readOnly": False, "signKey": {"secret": "signing"}},
            "extraEnv": ENGINE_ENV + ONE_THREAD,
            **OPT_INS,
        }
        namespace.install("llm", chart_values(images, published.uri, changes))
        pod = Pod.of_release(namespace, "llm")
        monitor, rules = namespace.get("podmonitor/llm"), namespace.get("prometheusrule/llm")
        with prometheus_for(monitor, rules, tmp_path_factory.mktemp("prometheus")) as prometheus:
            pod.wait_until_ready()
            eventually(
                lambda: len(prometheus.query('modelstage_phase{phase="serving"} == 1')) == 2,
                "both ports to be scraped and to report `serving`",
            )
            yield Release(pod, prometheus)
