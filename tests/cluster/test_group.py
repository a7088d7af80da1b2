"""The chart with `nodes: 2`. LeaderWorkerSet's controller is not installed, so the test makes its pods."""

import os
import re
import subprocess

import pytest
import yaml

from testbed.engine import PIPELINE_ON_CPU
from testbed.models import smollm2, weight_bytes
from tests.cluster.clients import load_on
from tests.cluster.containers import expand, options_of
from tests.cluster.kube import eventually, merged, only, render
from tests.cluster.platforms import as_pod
from tests.cluster.pods import Pod
from tests.cluster.settings import ENGINE_ENV, MODEL, chart_values
from tests.cluster.values import OPT_INS, RESTRICTED

pytestmark = pytest.mark.cluster

GROUP = {"model": {"uri": "s3://models/llm"}, "nodes": 3, "monitoring": {"enabled": True}}


@pytest.mark.parametrize("mode", ["sidecar", "init"])
def test_the_group_and_its_pods_are_accepted(namespace, mode):
    changes = OPT_INS | {"fetcher": {"mode": mode}, "strategy": {"type": "RollingUpdate"}}
    manifests = render(merged(GROUP, changes), namespace=namespace.name)
    assert "Deployment" not in {manifest["kind"] for manifest in manifests}
    namespace.dry_run(*manifests, as_pod(manifests, 0, "leader"), as_pod(manifests, 1, "leader"))


@pytest.mark.parametrize(
    ("groups", "policy", "annotated"),
    [
        pytest.param([], "RecreateGroupAfterStart", False, id="unknown"),
        pytest.param(["leaderworkerset"], "RecreateGroupOnPodRestart", True, id="before-0.9"),
        pytest.param(["leaderworkerset", "disaggregatedset"], "RecreateGroupAfterStart", False, id="0.9"),
    ],
)
def test_the_restart_policy_is_one_that_the_cluster_knows(namespace, groups, policy, annotated):
    flags = [f"--api-versions={group}.x-k8s.io/v1" for group in groups]
    group = only("LeaderWorkerSet", render(GROUP, *flags, namespace=namespace.name))
    assert group["spec"]["leaderWorkerTemplate"]["restartPolicy"] == policy
    assert ("annotations" in group["metadata"]) == annotated
    namespace.dry_run(group)


@pytest.mark.parametrize("mode", ["sidecar", "init"])
def test_no_field_is_null(mode):
    """kubectl drops such a field, but Helm 4 sends it, and a custom resource's schema then refuses it."""
    manifests = render(merged(GROUP, OPT_INS | {"fetcher": {"mode": mode}}))
    assert re.findall(r"\S+: null$", yaml.safe_dump_all(manifests), re.MULTILINE) == []


def test_only_the_leader_is_asked_and_the_alerts_watch_all():
    manifests = render(GROUP)
    pods = [as_pod(manifests, index, "leader") for index in (0, 2)]
    selector = only("Service", manifests)["spec"]["selector"]
    assert [selector.items() <= pod["metadata"]["labels"].items() for pod in pods] == [True, False]
    assert ["readinessProbe" in pod["spec"]["containers"][0] for pod in pods] == [True, False]
    rule = only("PrometheusRule", manifests)["spec"]["groups"][0]["rules"][0]
    watched = re.search(r'pod=~"(.*?)"', rule["expr"])[1]
    assert all(re.fullmatch(watched, pod["metadata"]["name"]) for pod in pods)


@pytest.mark.parametrize(
    ("flags", "known"),
    [
        ([], True),
        (["--pipeline-parallel-size", "3", "-tp", "2"], True),
        (["--pipeline-parallel-size=1", "--tensor-parallel-size=6"], False),
        (["-pp", "6"], False),
        (["--pipe=1", "--tensor=6"], False),
        (["-dp", "3"], False),
        (["-dp", "2", "-pp", "3"], False),
    ],
)
def test_a_sidecar_is_told_its_stage_where_each_pod_is_one(flags, known):
    manifests = render(merged(GROUP, {"server": {"gpus": 2, "extraArgs": flags}}))
    for index in (0, 2):
        (fetcher,) = as_pod(manifests, index, "leader")["spec"]["initContainers"]
        assert options_of(fetcher).pipeline_stage == ((index, 3) if known else None)
        assert fetcher["args"] == ["s3://models/llm", "/mnt/models", "--sidecar"]


def test_a_fetcher_that_fails_at_first_goes_on_without_a_restart(namespace, images, cluster_store):
    """LeaderWorkerSet would recreate the group for that restart, once all its pods had started."""
    bucket = cluster_store.bucket()
    values = chart_values(images, bucket.uri("model"), {"nodes": 2})
    manifest = as_pod(render(values, namespace=namespace.name), 0, "leader")
    # Only the fetcher matters here. The server's place is taken by something that stops at once.
    idle = {"image": images.fetcher, "command": ["sh", "-c", "trap exit TERM; sleep 600 & wait"]}
    manifest["spec"]["containers"] = [idle | {"name": "idle", "securityContext": RESTRICTED}]
    namespace.apply(manifest)
    pod = Pod(namespace, manifest["metadata"]["name"])
    eventually(lambda: pod.containers().get("fetcher", {}).get("containerID"), "the fetcher to start")
    eventually(lambda: "model_not_found" in pod.logs("fetcher"), "the fetcher to fail")

    bucket.upload(smollm2(), "model")
    pod.wait_until_ready(restarts=0)
    # Far less than its grace, so the signal has reached modelstage.
    namespace.kubectl("delete", "pod", pod.name, "--timeout=60s")


@pytest.mark.parametrize(
    ("codes", "last"), [([0], 0), ([2], 2), ([3, 4, 1, 0], 0), ([4] * 5, 4), ([5] * 9 + [0], 0)]
)
def test_a_groups_fetcher_waits_out_an_outage_but_ends_up_showing_any_other_failure(tmp_path, codes, last):
    (tmp_path / "codes").write_text("".join(f"{code}\n" for code in [*codes, 0]))
    exits_with_the_next_code = 'code=$(head -1 codes); sed -i 1d codes; echo "$3"; exit $code'
    for name, script in {"modelstage": exits_with_the_next_code, "sleep": "exit"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (fetcher,) = as_pod(render(GROUP), 0, "leader")["spec"]["initContainers"]
    command = [expand(each, {}) for each in fetcher["command"]]
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    result = subprocess.run([*command, "a", "b c"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (last, "b c\n" * len(codes))


@pytest.mark.slow
def test_two_pods_serve_one_model_and_finish_an_answer_when_both_are_deleted(namespace, images, model_uri):
    own_address = {"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    env = {"GLOO_SOCKET_IFNAME": "eth0", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    kept = [each for each in ENGINE_ENV if each["name"] not in (*env, "VLLM_HOST_IP")]
    changes = {
        "nodes": 2,
        "preStopSeconds": 2,
        "server": {"extraArgs": ["--max-model-len=1024", *PIPELINE_ON_CPU]},
        "extraEnv": [*kept, own_address, *({"name": name, "value": value} for name, value in env.items())],
    }
    manifests = render(chart_values(images, model_uri, changes), namespace=namespace.name)
    leader, worker = Pod(namespace, "llm-group-0"), Pod(namespace, "llm-group-0-1")

    # The cluster may have no DNS, so the leader's address is its IP.
    first = as_pod(manifests, 0, "")
    first["spec"]["containers"][0]["env"][0] = own_address | {"name": "LWS_LEADER_ADDRESS"}
    namespace.apply(first)
    address = eventually(lambda: leader.read()["status"].get("podIP"), "the leader's address")
    namespace.apply(as_pod(manifests, 1, address))

    leader.wait_until_ready()
    assert "Paris" in leader.capital_of_france(MODEL)
    eventually(lambda: worker.status()["phase"] == "serving", "the worker to report serving")
    assert [list(pod.status()["ranks"]) for pod in (leader, worker)] == [["0"], ["1"]]
    for pod in (leader, worker):
        status = pod.status()
        (rank,) = status["ranks"].values()
        assert rank["head_start_bytes"] > rank["loaded_bytes"] / 2
        # The buffer has room for the whole model.
        assert status["fetch_bytes"] < 0.8 * weight_bytes(smollm2())

    with load_on(namespace, 0) as (clients, pool):
        asking = pool.submit(clients.ask, leader.name, 600)
        # As the controller does in a rollout.
        namespace.kubectl("delete", "pods", leader.name, worker.name, "--wait=false")
        asking.result()
        eventually(lambda: len(clients.gone) == 2, "both pods to go, long before their grace ends")
    (answer,) = clients.answers
    assert answer.received == answer.asked
    # Beyond the sleep, and beyond the 5 s that vLLM would get without a drain.
    assert answer.ended > clients.deleted[worker.name] + 2 + 5
