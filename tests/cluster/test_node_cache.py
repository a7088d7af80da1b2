"""One pod fills the node cache, and a pod of another user starts from it while the store is stopped."""

import contextlib
import json
import secrets

import pytest
import yaml

from testbed.models import smollm2, weight_bytes
from testbed.process import modelstage
from tests.cluster import platforms
from tests.cluster.dashboard import panel_queries
from tests.cluster.kube import DEPLOY, eventually, merged, run
from tests.cluster.pods import Pod
from tests.cluster.prometheus import prometheus_for
from tests.cluster.settings import MODEL, TWO_USERS, chart_values
from tests.cluster.store import connect, minio_for_pods

pytestmark = pytest.mark.cluster

GROUP = TWO_USERS["securityContext"]["fsGroup"]


def user(number):
    """Only the fsGroup is common to them."""
    return {"podSecurityContext": {"runAsUser": GROUP + number, "runAsGroup": number, "fsGroup": GROUP}}


@pytest.fixture(scope="module")
def node():
    """The selector of one node."""
    (first, *_) = json.loads(run("kubectl", "get", "nodes", "--output=json"))["items"]
    return {"kubernetes.io/hostname": first["metadata"]["labels"]["kubernetes.io/hostname"]}


@pytest.fixture
def on_node(new_namespace, images, node):
    """Yields a folder that the node does not have yet, and a way to run a command on it as root."""
    folder = f"/var/tmp/modelstage-test-{secrets.token_hex(4)}"
    with new_namespace("privileged") as namespace:
        container = {
            "name": "shell",
            "image": images.fetcher,
            "command": ["sleep", "3600"],
            "securityContext": {"runAsUser": 0},
            "volumeMounts": [{"name": "node", "mountPath": "/var/tmp"}],
        }
        spec = {"containers": [container], "nodeSelector": node, "terminationGracePeriodSeconds": 0}
        volume = {"name": "node", "hostPath": {"path": "/var/tmp", "type": "DirectoryOrCreate"}}
        namespace.apply(platforms.pod(spec | {"volumes": [volume]}))
        pod = Pod(namespace, "llm")
        pod.wait_until_ready()
        try:
            yield folder, lambda *command: pod.exec("shell", *command, folder).strip()
        finally:
            pod.exec("shell", "rm", "-rf", folder)


@pytest.fixture
def claim(namespace, on_node, node):
    """The example's, on a folder that only root can write."""
    folder, shell = on_node
    shell("mkdir", "--mode=700")
    volume, claim = yaml.safe_load_all((DEPLOY / "examples/node-cache-volume.yaml").read_text())
    volume["metadata"]["name"] = claim["spec"]["volumeName"] = namespace.name
    volume["spec"]["local"]["path"] = folder
    ((key, name),) = node.items()
    (term,) = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    term["matchExpressions"][0] |= {"key": key, "values": [name]}
    namespace.apply(volume, claim)
    yield claim["metadata"]["name"]
    run("kubectl", "delete", "persistentvolume", namespace.name, "--wait=false")


@contextlib.contextmanager
def store_with_the_model(namespace, home):
    """Yields the chart's values that pin the model. Afterwards the store is gone."""
    with minio_for_pods(home) as store:
        connect(namespace, store)
        uri = store.bucket().uri(MODEL)
        assert (result := modelstage("push", smollm2(), uri, env=store.env, timeout=180)).code == 0, result
        report = json.loads(modelstage("check", uri, "--json", env=store.env).stdout)
        yield (
            uri,
            {"expectRevision": report["model"]["revision"]},
            {"expectDigest": report["model"]["digest"]},
        )


def start_in_outage(namespace, values):
    namespace.install("second", values)
    pod = Pod.of_release(namespace, "second")
    pod.wait_until_ready()
    assert "store_outage" in pod.logs("fetcher")
    assert pod.total("modelstage_started_in_outage") == 1
    assert pod.bytes_from("cache") == weight_bytes(smollm2())
    return pod


@pytest.fixture
def prefetched(namespace, images, node, claim, tmp_path):
    """The values of another user's release, for a model that is now in the cache alone."""
    with store_with_the_model(namespace, tmp_path) as (uri, _, digest):
        changes = {
            "model": digest,
            "nodeSelector": node,
            "nodeCache": {"existingClaim": claim, "size": "1Gi"},
        }
        values = chart_values(images, uri, changes)
        prefetching = {"replicas": 0, "nodeCache": {"prefetch": {"enabled": True}}}
        namespace.install("first", merged(values, prefetching | user(1)))
        Pod.of_release(namespace, "first", "modelstage-prefetch").wait_until_ready()
    return merged(values, user(2))


def test_after_prefetch_a_sidecar_stages_from_a_claim_without_the_store(namespace, prefetched):
    namespace.install("second", prefetched)
    pod = Pod.of_release(namespace, "second")
    try:
        eventually(lambda: pod.read()["status"]["phase"] == "Running", "the server's start", 60)
    except TimeoutError as error:
        raise AssertionError(f"{error}.\n{pod.report()}") from None
    assert "store_outage" in pod.logs("fetcher")
    assert pod.total("modelstage_started_in_outage") == 1
    assert pod.open_to_others("/mnt/node-cache") == []


@pytest.mark.slow
def test_after_prefetch_a_pod_serves_from_a_claim_without_the_store(namespace, prefetched, tmp_path):
    pod = start_in_outage(namespace, prefetched)

    monitor, rules = namespace.get("podmonitor/second"), namespace.get("prometheusrule/second")
    with prometheus_for(monitor, rules, tmp_path) as prometheus:
        assert "Paris" in pod.capital_of_france(MODEL)
        ((alert, _),) = eventually(lambda: prometheus.query('ALERTS{alertstate="firing"}'), "an alert")
        assert (alert["alertname"], alert["pod"]) == ("ModelstageStartedInOutage", pod.name)
        rows = prometheus.query(panel_queries(namespace.name)["Bytes by origin"])
        assert [row for row in rows if row[1]] == [({"origin": "cache"}, weight_bytes(smollm2()))]


@pytest.mark.slow
def test_after_a_first_pod_a_second_gives_the_same_tokens_from_a_host_path_without_the_store(
    new_namespace, images, node, on_node, tmp_path
):
    folder, shell = on_node

    def tokens(pod):
        body = {"prompt": "Once upon a time", "max_tokens": 32, "temperature": 0, "return_token_ids": True}
        return json.loads(pod.request(8000, "/v1/completions", body))["choices"][0]["token_ids"]

    with new_namespace("privileged") as namespace:
        with store_with_the_model(namespace, tmp_path) as (uri, revision, _):
            cache = {"hostPath": folder, "size": "1Gi"}
            values = chart_values(images, uri, {"nodeSelector": node, "nodeCache": cache})
            namespace.install("first", merged(values, user(1) | {"replicas": 0}))
            patch = {"spec": {"replicas": 1, "template": {"spec": TWO_USERS}}}
            namespace.kubectl("patch", "deployment/first", "--patch", json.dumps(patch))
            first = Pod.of_release(namespace, "first")
            first.wait_until_ready()
            expected = tokens(first)
            assert len(expected) > 8
            assert first.total("modelstage_started_in_outage") == 0
            assert first.open_to_others("/mnt/node-cache") == []
            namespace.kubectl("delete", "deployment/first", "--cascade=foreground")
        assert shell("stat", "--format=%a %g") == f"2770 {GROUP}"

        changes = {"model": revision, "fetcher": {"mode": "init"}}
        assert tokens(start_in_outage(namespace, merged(values, changes | user(2)))) == expected


@pytest.mark.slow
def test_a_host_path_that_was_set_up_by_hand_keeps_its_permissions(new_namespace, images, node, on_node):
    folder, shell = on_node
    shell("install", "--directory", "--mode=750", "--group=7")
    changes = {"nodeSelector": node, "nodeCache": {"hostPath": folder}}
    with new_namespace("privileged") as namespace:
        namespace.install("llm", chart_values(images, "s3://no-such-bucket/llm", changes | user(1)))
        assert Pod.of_release(namespace, "llm").wait_for_exit("create-node-cache")["exitCode"] == 0
    assert shell("stat", "--format=%a %g") == "750 7"
