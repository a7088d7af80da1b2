"""A model that cannot be loaded says why in the pod's status, and vLLM never starts."""

import pytest

from testbed.checkpoints import shard_name
from testbed.models import smollm2
from testbed.signatures import key_pair
from tests.cluster.pods import Pod
from tests.cluster.settings import chart_values

pytestmark = pytest.mark.cluster

MODES = pytest.mark.parametrize("mode", ["sidecar", pytest.param("init", marks=pytest.mark.slow)])


def refusal(namespace, values):
    """Install, and return the fetcher's exit code and message."""
    namespace.install("llm", values)
    pod = Pod.of_release(namespace, "llm")
    ended = pod.wait_for_exit("fetcher")
    assert ended["message"].strip() in pod.describe()
    server = pod.containers()["server"]
    assert "waiting" in server["state"]
    assert "containerID" not in server
    return ended["exitCode"], ended["message"]


@MODES
def test_a_wrong_secret(namespace, images, cluster_store, model_uri, mode):
    wrong = {"AWS_ENDPOINT_URL": cluster_store.endpoint, "AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    namespace.secret("s3-credentials", cluster_store.credentials.env | wrong)
    code, message = refusal(namespace, chart_values(images, model_uri, {"fetcher": {"mode": mode}}))
    assert (code, message.partition(":")[0]) == (3, "credentials_rejected")
    assert "not-the-secret" not in message


@MODES
def test_a_missing_shard(namespace, images, cluster_store, mode):
    bucket = cluster_store.bucket()
    uri = bucket.upload(smollm2(), "model")
    bucket.delete(f"model/{shard_name(2, 4)}")
    code, message = refusal(namespace, chart_values(images, uri, {"fetcher": {"mode": mode}}))
    assert (code, message.partition(":")[0]) == (4, "shard_missing")
    assert shard_name(2, 4) in message


def test_a_signer_who_is_not_trusted(namespace, images, model_uri, tmp_path):
    _, other = key_pair(tmp_path)
    namespace.secret("keys", {"other.pub": other.read_text()})
    changes = {"model": {"signedBy": [{"secret": "keys", "key": "other.pub"}]}}
    code, message = refusal(namespace, chart_values(images, model_uri, changes))
    assert (code, message.partition(":")[0]) == (4, "signer_untrusted")


@pytest.mark.slow
def test_a_forgotten_ca(namespace, images, model_uri):
    code, message = refusal(namespace, chart_values(images, model_uri, {"s3": {"caBundles": []}}))
    assert (code, message.partition(":")[0]) == (3, "tls_untrusted")


@pytest.mark.slow
def test_an_unexpected_revision(namespace, images, model_uri):
    code, message = refusal(
        namespace, chart_values(images, model_uri, {"model": {"expectRevision": "0" * 16}})
    )
    assert (code, message.partition(":")[0]) == (4, "revision_mismatch")
