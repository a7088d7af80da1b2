"""The fetcher as a plain init container, which a restart of the server does not run again."""

import pytest

from testbed.models import smollm2
from tests.cluster.kube import CommandError, eventually, only, render
from tests.cluster.pods import Pod
from tests.cluster.settings import chart_values

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def test_it_serves_from_a_read_only_mount_and_a_killed_server_refuses_a_new_revision(
    namespace, images, cluster_store
):
    bucket = cluster_store.bucket()
    changes = {
        "fetcher": {"mode": "init"},
        "model": {"servedName": "chat"},
        "s3": {"endpoint": cluster_store.endpoint},
    }
    namespace.secret("s3-credentials", cluster_store.credentials.env | {"AWS_ENDPOINT_URL": ""})
    values = chart_values(images, bucket.upload(smollm2(), "model"), changes)
    deployment = only("Deployment", render(values, namespace=namespace.name))
    # Process 1 cannot be killed from inside its own namespace.
    deployment["spec"]["template"]["spec"]["shareProcessNamespace"] = True
    namespace.apply(deployment)

    pod = Pod.of_release(namespace, "llm")
    pod.wait_until_ready()
    assert pod.containers()["fetcher"]["state"]["terminated"]["exitCode"] == 0
    with pytest.raises(CommandError, match="Read-only file system"):
        pod.exec("server", "touch", "/mnt/models/file")
    assert "Paris" in pod.capital_of_france("chat")
    first = pod.status()
    assert first["progress"] == 1
    assert first["ranks"]["0"]["head_start_bytes"] > 0

    bucket.clear("model")
    bucket.upload(smollm2(shards=2), "model")
    pod.kill("server", "modelstage serve")
    assert pod.wait_for_exit("server")["exitCode"] == 137

    def refusal():
        ended = pod.wait_for_exit("server")
        return ended["exitCode"] != 137 and ended

    ended = eventually(refusal, "the restarted server to exit", 120)
    assert (ended["exitCode"], ended["message"].partition(":")[0]) == (4, "source_changed")
