"""The objects around the pods: the autoscaler, the budget, the policy, the routes, names and labels."""

import json

import pytest

from tests.cluster.kube import CommandError, eventually, merged, only, render
from tests.cluster.platforms import as_pod
from tests.cluster.promtool import answers
from tests.cluster.values import (
    APPS,
    EVERYTHING,
    FLEET,
    LEAST,
    ODD,
    OPENSHIFT,
    OPT_INS,
    RESTRICTED,
    STORE,
    pod_spec,
)

pytestmark = pytest.mark.cluster

KINDS = pytest.mark.parametrize(("kind", "nodes"), [("Deployment", 1), ("LeaderWorkerSet", 2)])


def spec_of(kind, changes, *flags):
    return only(kind, render(merged(LEAST, changes), *flags))["spec"]


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items()


@pytest.fixture(scope="module")
def fleet():
    return render(merged(merged(LEAST, EVERYTHING), FLEET))


@KINDS
def test_replicas_are_left_out_where_something_else_decides(kind, nodes):
    given = [{}, {"replicas": 0}, {"replicas": None}, {"replicas": 3, "autoscaling": {"enabled": True}}]
    found = [spec_of(kind, changes | {"nodes": nodes}).get("replicas", "absent") for changes in given]
    assert found == [1, 0, "absent", "absent"]


@KINDS
def test_the_autoscaler_scales_this_release_by_its_own_requests(kind, nodes, tmp_path):
    changes = {"nodes": nodes, "fullnameOverride": "chat", "monitoring": {"alerts": {"pods": ".+"}}}
    manifests = render(merged(LEAST, OPT_INS | changes))
    spec, target = only("ScaledObject", manifests)["spec"], only(kind, manifests)
    assert spec["scaleTargetRef"] == {
        "apiVersion": target["apiVersion"],
        "kind": kind,
        "name": target["metadata"]["name"],
    }

    middle = "group" if nodes > 1 else "5d9c"
    series = {}
    for state, factor in (("waiting", 1), ("running", 10)):
        for namespace, pod, more, count in [
            ("ml", f"chat-{middle}-0", 'engine="0"', 1),
            ("ml", f"chat-{middle}-0", 'engine="0", job="again"', 1),
            ("ml", f"chat-{middle}-0", 'engine="1"', 2),
            ("ml", f"chat-{middle}-1", 'engine="0"', 4),
            ("ml", f"chat-big-{middle}-0", 'engine="0"', 8),
            ("other", f"chat-{middle}-2", 'engine="0"', 16),
        ]:
            series[f'vllm:num_requests_{state}{{namespace="{namespace}", pod="{pod}", {more}}}'] = (
                count * factor
            )
    waiting, running = (trigger["metadata"]["query"] for trigger in spec["triggers"])
    assert answers(series, {waiting: {"{}": 7}, running: {"{}": 70}}, tmp_path)


def test_lost_metrics_are_an_error_unless_there_may_be_no_pod(fleet):
    usual, from_zero = spec_of("ScaledObject", OPT_INS), only("ScaledObject", fleet)["spec"]
    assert [each["minReplicaCount"] for each in (usual, from_zero)] == [1, 0]
    assert [each["triggers"][0]["metadata"]["ignoreNullValues"] for each in (usual, from_zero)] == [
        "false",
        "true",
    ]
    assert [each.get("cooldownPeriod") for each in (usual, from_zero)] == [None, 900]
    assert from_zero["triggers"][2:] == FLEET["autoscaling"]["extraTriggers"]


def test_zeros_in_the_autoscalers_values_are_kept():
    changes = {"runningRequests": 0, "behavior": {"scaleUp": {"stabilizationWindowSeconds": 0}}}
    spec = spec_of("ScaledObject", merged(OPT_INS, {"autoscaling": changes}))
    assert [trigger["name"] for trigger in spec["triggers"]] == ["waiting"]
    assert (
        spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]["scaleUp"]["stabilizationWindowSeconds"]
        == 0
    )


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"autoscaling": {"minReplicas": 5}}, "above autoscaling.maxReplicas"),
        ({"autoscaling": {"minReplicas": 0}}, "Add autoscaling.extraTriggers"),
        ({"podDisruptionBudget": {"maxUnavailable": "25%"}, "nodes": 2}, "Give a number"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs is empty"),
        ({"adapters": {"uri": "s3://models/adapters"}, "nodes": 2}, "adapters.uri needs nodes: 1"),
    ],
)
def test_what_could_not_work_is_not_rendered(changes, complaint):
    with pytest.raises(CommandError, match=complaint):
        render(merged(LEAST | OPT_INS, changes))


def test_the_budget_covers_a_groups_workers_and_no_test_pod():
    manifests = render(LEAST | OPT_INS | {"nodes": 2})
    pods = [as_pod(manifests, 0, "leader"), as_pod(manifests, 1, "leader"), only("Pod", manifests)]
    selector = only("PodDisruptionBudget", manifests)["spec"]["selector"]
    assert [selects(selector, pod["metadata"]["labels"]) for pod in pods] == [True, True, False]


def test_the_budget_lets_a_drain_evict_a_pod_that_never_turns_ready(namespace, images):
    manifests = render(LEAST | OPT_INS, namespace=namespace.name)
    deployment = only("Deployment", manifests)
    # A Pending pod is evicted whatever the budget says, so these must run.
    idle = {
        "name": "idle",
        "image": images.fetcher,
        "command": ["sleep", "600"],
        "securityContext": RESTRICTED,
    }
    deployment["spec"]["replicas"] = 2
    deployment["spec"]["template"]["spec"] |= {
        "initContainers": [],
        "containers": [idle | {"readinessProbe": {"tcpSocket": {"port": 8000}}}],
        "terminationGracePeriodSeconds": 0,
    }
    namespace.apply(deployment, only("PodDisruptionBudget", manifests))
    pod, *_ = eventually(
        lambda: namespace.get("pods", "--field-selector=status.phase=Running")["items"], "a pod"
    )
    name = pod["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
    assert "Success" in namespace.kubectl("create", "--raw", path, "--filename=-", stdin=eviction)


def passes(rules, direction, port, namespace, pod):
    """Whether a policy in the namespace `ml` admits this peer. Each is a dict of labels."""

    def is_peer(peer):
        if "namespaceSelector" in peer:
            return selects(peer["namespaceSelector"], namespace) and selects(peer.get("podSelector", {}), pod)
        return "podSelector" in peer and namespace == named("ml") and selects(peer["podSelector"], pod)

    return any(
        (not rule.get("ports") or port in [each["port"] for each in rule["ports"]])
        and (not rule.get(direction) or any(map(is_peer, rule[direction])))
        for rule in rules
    )


def named(namespace):
    return {"kubernetes.io/metadata.name": namespace}


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({}, (), dict.fromkeys(["test", "client", "prometheus", "stranger"], (8000, 9400))),
        (
            {"clients": [APPS]},
            (),
            {"test": (8000,), "client": (8000,), "prometheus": (8000, 9400), "stranger": ()},
        ),
        (
            {"clients": [APPS], "scrapers": []},
            (),
            {"test": (8000,), "client": (8000,), "prometheus": (), "stranger": ()},
        ),
        ({"clients": [APPS]}, OPENSHIFT, {"openshift": (8000, 9400), "prometheus": ()}),
    ],
)
def test_the_policy_opens_the_ranks_ports_only_to_the_release(changes, flags, expected):
    manifests = render(merged(LEAST, {"nodes": 2, "networkPolicy": changes}), *flags)
    policy = only("NetworkPolicy", manifests)["spec"]
    leader, worker = (as_pod(manifests, index, "leader")["metadata"]["labels"] for index in (0, 1))
    peers = {
        "leader": (named("ml"), leader),
        "worker": (named("ml"), worker),
        "test": (named("ml"), only("Pod", manifests)["metadata"]["labels"]),
        "client": ({"team": "apps"}, {}),
        "prometheus": (named("monitoring"), {}),
        "openshift": (named("openshift-user-workload-monitoring"), {}),
        "stranger": (named("other"), leader),
    }
    ports = (8000, 9400, 29501)
    expected = expected | {"leader": ports, "worker": ports}
    assert all(selects(policy["podSelector"], labels) for labels in (leader, worker))
    assert policy["policyTypes"] == ["Ingress"]
    assert {
        name: tuple(port for port in ports if passes(policy["ingress"], "from", port, *peers[name]))
        for name in expected
    } == expected


@pytest.mark.parametrize(
    ("changes", "open_ports"),
    [
        ({}, None),
        ({"nodes": 2}, [8000, 9400, 4180]),
        ({"nodes": 2, "networkPolicy": {"enabled": False}}, None),
        ({"networkPolicy": {"enabled": True}}, [8000, 9400]),
    ],
)
def test_a_group_has_a_policy_by_default_which_leaves_the_users_containers_open(changes, open_ports):
    proxy = {"name": "proxy", "ports": [{"containerPort": 4180}]}
    manifests = render(LEAST | changes | {"extraContainers": [proxy]})
    found = [
        [port for port in (8000, 9400, 4180, 29501) if passes(each["spec"]["ingress"], "from", port, {}, {})]
        for each in manifests
        if each["kind"] == "NetworkPolicy"
    ]
    assert found == ([open_ports] if open_ports else [])


def test_the_default_policy_opens_nothing_that_the_namespace_has_closed(namespace):
    def policy(name, **spec):
        head = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
        return head | {"metadata": {"name": name}, "spec": spec}

    def is_open(values, name="llm"):
        namespace.upgrade("llm", values)
        rules = namespace.get(f"networkpolicy/{name}")["spec"]["ingress"]
        assert rules[0]["from"], "the ranks must reach one another"
        return passes(rules, "from", 8000, named("other"), {})

    def is_open_beside(selector, direction="Ingress"):
        namespace.apply(policy("theirs", podSelector=selector, policyTypes=[direction]))
        return is_open({})

    def expression(key, operator, *values):
        return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}

    namespace.install("llm", LEAST | {"nodes": 2, "podLabels": {"team": "ml"}})
    assert not is_open_beside({"matchLabels": {"leaderworkerset.sigs.k8s.io/name": "llm-group"}})
    assert is_open_beside({"matchLabels": {"team": "web"}})
    assert is_open_beside(expression("team", "NotIn", "ml"))
    assert is_open_beside(expression("tier", "Exists"))
    assert not is_open_beside({})
    assert not is_open_beside({"matchLabels": {"team": "ml"}})
    assert not is_open_beside(expression("team", "In", "ml", "web"))
    assert not is_open_beside(expression("tier", "DoesNotExist"))
    assert is_open_beside({}, "Egress")
    assert is_open({"fullnameOverride": "renamed"}, "renamed"), "its own earlier policy is nobody else's"
    assert not is_open({"extraObjects": [policy("extra", podSelector={})]}, "renamed")


def test_egress_rules_keep_dns_and_the_groups_own_traffic(fleet):
    servers, prefetch = (each["spec"] for each in fleet if each["kind"] == "NetworkPolicy")
    for policy, kind in ((servers, "Deployment"), (prefetch, "DaemonSet")):
        labels = only(kind, fleet)["spec"]["template"]["metadata"]["labels"]
        assert selects(policy["podSelector"], labels)
        assert policy["policyTypes"] == ["Ingress", "Egress"]
        assert STORE in policy["egress"]
        assert passes(policy["egress"], "to", 53, named("kube-system"), {})
        assert not passes(policy["egress"], "to", 443, named("other"), {})
        assert passes(policy["egress"], "to", 29501, named("ml"), labels) == (kind == "Deployment")


def test_the_routes_and_helm_test_lead_to_the_service(fleet):
    service = only("Service", fleet)
    name, port = service["metadata"]["name"], service["spec"]["ports"][0]["port"]
    assert (name, port) == ("chat", 80)
    rules = only("Ingress", fleet)["spec"]["rules"]
    assert [rule["host"] for rule in rules] == FLEET["ingress"]["hosts"]
    backend = {"service": {"name": name, "port": {"number": port}}}
    assert [(each["path"], each["backend"]) for each in rules[1]["http"]["paths"]] == [
        ("/v1", backend),
        ("/health", backend),
    ]
    (rule,) = only("HTTPRoute", fleet)["spec"]["rules"]
    assert rule == {
        "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],
        "backendRefs": [{"name": name, "port": port}],
    }
    test = only("Pod", fleet)
    assert test["spec"]["containers"][0]["args"] == [f"http://{name}:{port}"]
    assert not selects({"matchLabels": service["spec"]["selector"]}, test["metadata"]["labels"])


def test_the_route_has_a_timeout_if_one_is_asked_for():
    (rule,) = spec_of("HTTPRoute", {"httpRoute": FLEET["httpRoute"] | {"timeout": "0s"}})["rules"]
    assert rule["timeouts"] == {"request": "0s"}


def test_long_release_names_stay_apart_and_short_ones_stay_as_they_are():
    short = "a" * 30 + "-" + "b" * 9
    releases = (short, f"{short}-blue", f"{short}-green")
    names = [only("Deployment", render(LEAST, release=each))["metadata"]["name"] for each in releases]
    assert names[0] == short
    assert len(set(names)) == 3
    assert max(map(len, names)) == 40


def test_every_object_and_pod_has_the_common_labels_and_the_new_name(fleet):
    pods = [only(kind, fleet)["spec"]["template"] for kind in ("Deployment", "DaemonSet")]
    assert {each["metadata"]["labels"]["cost-center"] for each in fleet + pods} == {"0123"}
    assert {each["metadata"]["name"].partition("-")[0] for each in fleet} == {"chat", "a"}


def test_common_labels_give_way_to_all_others():
    common = {"app.kubernetes.io/name": "other", "team": "all"}
    deployment = only("Deployment", render(LEAST | {"commonLabels": common, "podLabels": {"team": "ml"}}))
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert selects(deployment["spec"]["selector"], labels)
    assert (deployment["metadata"]["labels"]["team"], labels["team"]) == ("all", "ml")


def test_the_users_text_stays_text(fleet):
    spec = only("Deployment", fleet)["spec"]["template"]["spec"]
    assert spec["containers"][1:] == FLEET["extraContainers"]
    assert [each["name"] for each in spec["initContainers"]] == ["login", "fetcher"]
    assert {"name": "A", "value": ODD} in spec["containers"][0]["env"]
    assert [only(kind, fleet)["metadata"]["annotations"] for kind in ("Ingress", "HTTPRoute")] == [
        {"a": ODD}
    ] * 2
    assert [each["data"] for each in fleet if each["metadata"]["name"] == "a"] == [{"b": ODD}]


def test_a_spread_constraint_counts_this_release_unless_it_has_a_selector():
    plain = FLEET["topologySpreadConstraints"][0]
    own = plain | {"labelSelector": {"matchLabels": {"gpu": "true"}}}
    assert pod_spec({"topologySpreadConstraints": [plain, own]})["topologySpreadConstraints"] == [
        plain | {"labelSelector": spec_of("Deployment", {})["selector"]},
        own,
    ]
