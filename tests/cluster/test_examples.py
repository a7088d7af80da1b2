"""The manifests that do without the chart, each in a real pod."""

import re

import pytest

from tests.cluster import platforms
from tests.cluster.pods import Pod
from tests.cluster.settings import MODEL, fit_to_cpu

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("model_uri")]

CA = {"name": "AWS_CA_BUNDLE", "value": "/etc/store-ca/ca.crt"}


def start(namespace, manifest):
    namespace.apply(manifest)
    pod = Pod.labelled(namespace, "app=llm")
    pod.wait_until_ready()
    return pod


def throughput(pod, port):
    pattern = r'^modelstage_load_throughput_bytes_per_second\{.*rank="0".*\} (\S+)$'
    (value,) = re.findall(pattern, pod.request(port, "/metrics"), re.MULTILINE)
    return float(value)


def test_the_plain_deployment(namespace, images):
    manifest = fit_to_cpu(platforms.plain_pod(), images)
    manifest["spec"]["containers"][0]["env"].append(CA)
    pod = start(namespace, manifest)
    assert "Paris" in pod.capital_of_france(MODEL)
    assert throughput(pod, 9400) > 0


def test_kserve_with_its_own_variables_and_a_digest(namespace, images, cluster_store, published):
    namespace.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "s3-reader"}})
    # The Secret's annotations become these variables of the initializer. The server has the Secret's keys.
    namespace.config_map("store-ca", {"cabundle.crt": cluster_store.ca_bundle.read_text()})
    variables = cluster_store.credentials.env | {
        "S3_ENDPOINT": cluster_store.endpoint.removeprefix("https://"),
        "S3_USE_HTTPS": "1",
        "S3_VERIFY_SSL": "1",
        "S3_USER_VIRTUAL_BUCKET": "false",
        "awsAnonymousCredential": "false",
        "CA_BUNDLE_CONFIGMAP_NAME": "store-ca",
        "CA_BUNDLE_VOLUME_MOUNT_POINT": "/etc/store-ca",
    }
    manifest = fit_to_cpu(platforms.kserve_pod(), images)
    manifest["spec"]["initContainers"][0]["env"] = [{"name": k, "value": v} for k, v in variables.items()]
    (server,) = manifest["spec"]["containers"]
    server["args"].append(f"--expect-digest={published.digest}")
    server["env"].append(CA | {"value": "/etc/store-ca/cabundle.crt"})
    pod = start(namespace, manifest)
    assert "Paris" in pod.capital_of_france("llm", port=8080)
    assert throughput(pod, 8080) > 0


def test_production_stack_with_plain_vllm_serve(namespace, images):
    manifest = fit_to_cpu(platforms.production_stack_pod(), images)
    manifest["spec"]["initContainers"][0]["env"] = [CA]
    pod = start(namespace, manifest)
    assert "Paris" in pod.capital_of_france(MODEL)
    assert throughput(pod, 8000) > 0
