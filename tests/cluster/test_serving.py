"""One monitored server. The tests share its pod, and the one that harms it comes last."""

import hashlib
import json
import re
import urllib.error

import pytest
import yaml

from testbed.models import smollm2
from tests.cluster.dashboard import DASHBOARD, expand, panel_queries
from tests.cluster.kube import CHART, CommandError, eventually, run
from tests.cluster.pods import Pod
from tests.cluster.settings import (
    API_KEY,
    ARBITRARY_USER,
    ENGINE_ENV,
    MODEL,
    ONE_THREAD,
    RELEASE_FLAGS,
    WARM_CACHE,
    chart_values,
)

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def weight_bytes():
    total = 0
    for shard in smollm2().glob("*.safetensors"):
        with shard.open("rb") as file:
            total += shard.stat().st_size - 8 - int.from_bytes(file.read(8), "little")
    return total


def test_it_answers_a_chat_request(release):
    assert "Paris" in release.pod.capital_of_france(MODEL, token=API_KEY)


def test_it_refuses_a_request_without_the_api_key(release):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        release.pod.capital_of_france(MODEL)


def test_the_service_leads_to_the_server(release):
    namespace = release.pod.namespace
    (found,) = namespace.get("endpointslices", "--selector=kubernetes.io/service-name=llm")["items"]
    assert [port["port"] for port in found["ports"]] == [8000]
    assert [endpoint["targetRef"]["name"] for endpoint in found["endpoints"]] == [release.pod.name]


@pytest.mark.parametrize("container", ["fetcher", "server"])
def test_it_runs_under_any_uid_with_a_read_only_root_and_no_capabilities(release, container):
    status = release.pod.exec(container, "cat", "/proc/1/status")
    assert re.search(rf"^Uid:\s+{ARBITRARY_USER['runAsUser']}\s", status, re.MULTILINE)
    assert re.search(r"^CapBnd:\s+0+$", status, re.MULTILINE)
    with pytest.raises(CommandError, match="Read-only file system"):
        release.pod.exec(container, "touch", "/var/tmp/file")


@pytest.mark.parametrize("container", ["fetcher", "server"])
def test_the_image_has_its_bytecode(release, container):
    script = "import importlib.util as u, os; print([os.path.exists(u.find_spec(n).cached) for n in {}])"
    modules = ["modelstage.cli", "botocore", "json", *(["vllm", "torch"] if container == "server" else [])]
    found = release.pod.exec(container, "python3", "-c", script.format(modules))
    assert found.strip() == str([True] * len(modules))


def test_the_fetcher_has_no_torch(release):
    with pytest.raises(CommandError, match="No module named 'torch'"):
        release.pod.exec("fetcher", "python3", "-c", "import torch")


def test_weights_come_by_head_start_and_never_lie_on_a_disk(release, weight_bytes):
    status = release.pod.status()
    assert status["loaded_bytes"] == weight_bytes
    assert status["ranks"]["0"]["head_start_bytes"] > 0
    folders = ["/mnt/models", "/var/lib/modelstage", "/tmp", "/mnt/head-start"]

    def held():
        return int(
            release.pod.exec("server", "du", "--bytes", "--summarize", "--total", *folders).split()[-2]
        )

    eventually(lambda: held() < weight_bytes / 10, "the head start buffer to be freed", 20)


def test_prometheus_has_the_load_throughput_from_both_ports(release, weight_bytes):
    def from_both():
        rows = release.prometheus.query("modelstage_load_throughput_bytes_per_second")
        return len(rows) > 1 and rows

    rows = eventually(from_both, "both ports")  # One slow scrape hides a port until the next.
    assert sorted(labels["endpoint"] for labels, _ in rows) == ["http", "status"]
    seconds = release.pod.status()["ranks"]["0"]["seconds"]
    assert [value for _, value in rows] == pytest.approx([weight_bytes / seconds] * 2, rel=0.01)


def test_prometheus_has_the_digest_and_the_signer_of_what_is_served(release, published, weight_bytes):
    signer = f"key:sha256:{hashlib.sha256(published.public_key.encode()).hexdigest()}"

    def rows(query):
        return eventually(lambda: release.prometheus.query(query), query)

    ((labels, _),) = rows('max by (source, digest, signer) (modelstage_integrity_info{check="digest_list"})')
    assert labels == {"source": published.uri, "digest": published.digest, "signer": signer}
    assert rows('max(modelstage_verified_bytes{part="weights"})') == [({}, weight_bytes)]
    assert rows("max(modelstage_unverified_bytes)") == [({}, 0)]


def test_prometheus_saw_the_start_before_vllm_had_a_port(release):
    # Any one of these may fall between two scrapes.
    early = 'modelstage_phase{phase=~"booting|loading|warming", endpoint="status"}'
    assert release.prometheus.query(f"max(max_over_time({early}[1h]))") == [({}, 1)]


def test_every_dashboard_query_runs_and_counts_the_pod_once(release, weight_bytes):
    prometheus, status = release.prometheus, release.pod.status()
    queries = panel_queries(release.pod.namespace.name)
    rows = {title: prometheus.query(query) for title, query in queries.items()}
    values = {title: [value for _, value in found] for title, found in rows.items()}

    # On a busy node, a healthy start may have retried a slow answer.
    assert {title for title in rows if not rows[title]} - {"Retries"} == {"Errors"}
    assert [labels["phase"] for labels, _ in rows["Phase"]] == ["serving"]
    assert values["Progress"] == [1]
    assert values["Weights loaded"] == [weight_bytes]
    assert values["Load throughput"] == pytest.approx([status["ranks"]["0"]["bytes_per_second"]], rel=0.01)
    assert len(values["Throughput by rank"]) == len(values["Head start in memory"]) == 1
    assert values["Revisions"] == [1]
    assert sum(values["Warm cache"]) == 1
    assert {"staging", "booting", "loading"} <= {labels["phase"] for labels, _ in rows["Time in each phase"]}
    assert {labels["step"]: value for labels, value in rows["Time in each boot step"]}["import"] > 0
    origins = {labels["origin"]: value for labels, value in rows["Bytes by origin"]}
    assert origins == status["ranks"]["0"]["bytes_by_origin"]
    assert origins["store"] + origins["head_start"] == weight_bytes
    assert values["Bytes by origin over time"] == values["Bytes by origin"]
    took = pytest.approx(sum(status["phase_seconds"].values()))
    assert (values["Start time"], sum(values["Start time by phase"])) == ([took], took)
    assert values["Adapter lookups"] == [0] * 4
    # These two hide their zeros.
    assert prometheus.query(queries["Retries"].removesuffix("> 0"))
    assert prometheus.query(queries["Errors"].removesuffix("> 0"))


def test_every_panel_follows_the_choice_of_a_model(release):
    def filled(*model):
        queries = panel_queries(release.pod.namespace.name, *model)
        return {
            title for title, query in queries.items() if release.prometheus.query(query.removesuffix("> 0"))
        }

    assert filled(MODEL) == filled() == {panel["title"] for panel in DASHBOARD["panels"]}
    assert filled("another") == set()


def test_the_dashboards_variables_find_the_pod(release):
    pod, found = release.pod, {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        match = {"match[]": expand(series, pod.namespace.name)}
        found[variable["name"]] = release.prometheus.api(f"label/{label}/values", **match)
    assert found == {"namespace": [pod.namespace.name], "model": [MODEL], "pod": [pod.name]}
    assert json.loads(pod.namespace.get("configmap/llm-dashboard")["data"]["modelstage.json"]) == DASHBOARD


def test_the_alerts_watch_this_pod_and_stayed_quiet(release):
    rules = [rule for group in release.prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    selectors = {
        found for rule in rules for found in re.findall(r"(?:modelstage_\w+|up)\{.*?\}", rule["query"])
    }
    assert len(selectors) >= 4
    assert [selector for selector in selectors if not release.prometheus.query(selector)] == []
    assert release.prometheus.query('max_over_time(ALERTS{alertstate="firing"}[1h])') == []


def test_the_autoscalers_queries_find_this_pods_requests(release):
    triggers = release.pod.namespace.get("scaledobject/llm")["spec"]["triggers"]
    assert [len(release.prometheus.query(each["metadata"]["query"])) for each in triggers] == [1, 1]


def test_the_budget_lets_the_only_replica_go(release):
    def status():
        found = release.pod.namespace.get("poddisruptionbudget/llm")["status"]
        return found["currentHealthy"] and found

    assert eventually(status, "the budget to see the pod")["disruptionsAllowed"] == 1


def test_the_pod_of_helm_test_gets_an_answer(release):
    namespace = release.pod.namespace
    (hook,) = yaml.safe_load_all(run("helm", "get", "hooks", "llm", "--namespace", namespace.name))
    # The cluster may have no Services or DNS.
    hook["spec"]["hostAliases"] = [{"ip": release.pod.read()["status"]["podIP"], "hostnames": ["llm"]}]
    namespace.apply(hook)
    pod = Pod(namespace, hook["metadata"]["name"])
    assert pod.wait_for_exit("test")["exitCode"] == 0, pod.report()
    assert pod.logs("test").startswith(f"{MODEL} answered with ")


@pytest.mark.parametrize("port", [9400, 8000])
def test_promtool_has_no_complaint_about_our_metrics(release, port):
    scrape = release.pod.request(port, "/metrics")
    # vLLM's own names have colons, which promtool dislikes.
    ours = [line for line in scrape.splitlines() if port == 9400 or re.match(r"(# \w+ )?modelstage_", line)]
    assert any(line.startswith("modelstage_load_bytes_total{") for line in ours)
    run("promtool", "check", "metrics", stdin="\n".join(ours) + "\n")


@pytest.mark.slow
def test_a_pod_with_the_openshift_values_serves_from_the_first_pods_warm_cache(
    release, namespace, images, cluster_store, model_uri
):
    eventually(lambda: "warm_cache_published" in release.pod.logs("server"), "the warm cache")
    data_connection = {
        "AWS_S3_ENDPOINT": cluster_store.endpoint,
        "AWS_S3_BUCKET": "models",
        "AWS_DEFAULT_REGION": cluster_store.region,
    }
    namespace.secret("data-connection", data_connection | cluster_store.credentials.env)
    # A CA that did not sign the store's certificate, so that trust can come only from the injected bundle.
    service_ca = namespace.get("configmap/kube-root-ca.crt")["data"]["ca.crt"]
    namespace.config_map("openshift-service-ca.crt", {"service-ca.crt": service_ca})
    same_engine = {"server": {"extraArgs": RELEASE_FLAGS}, "extraEnv": ENGINE_ENV + ONE_THREAD}
    values = chart_values(images, model_uri, {"warmCache": WARM_CACHE} | same_engine)
    values["s3"] = {"credentialsSecret": "data-connection"}
    namespace.install("llm", values, "--values", CHART / "values-openshift.yaml")

    # What OpenShift's network operator does.
    (empty,) = namespace.get("configmaps", "--selector=config.openshift.io/inject-trusted-cabundle=true")[
        "items"
    ]
    patch = json.dumps({"data": {"ca-bundle.crt": cluster_store.ca_bundle.read_text()}})
    namespace.kubectl("patch", "configmap", empty["metadata"]["name"], "--patch", patch)

    pod = Pod.of_release(namespace, "llm")
    pod.wait_until_ready()
    assert "Paris" in pod.capital_of_france(MODEL)
    assert pod.status()["warm_cache"] == "hit"


@pytest.mark.slow
def test_a_dead_engine_is_noticed_and_the_server_comes_back_without_an_alert(release):
    pod = release.pod
    pod.kill("server", "VLLM::EngineCore")
    eventually(lambda: not pod.is_ready(), "the pod to turn unready", 30)
    assert pod.wait_for_exit("server")["message"].startswith("vllm_failed: ")

    pod.wait_until_ready(restarts=1)
    assert pod.containers()["fetcher"]["restartCount"] == 0
    assert "Paris" in pod.capital_of_france(MODEL, token=API_KEY)
    assert release.prometheus.query('max_over_time(ALERTS{alertstate="firing"}[1h])') == []
    errors = release.prometheus.query(panel_queries(pod.namespace.name)["Errors"])
    assert errors == [({"reason": "vllm_failed"}, 1)]
