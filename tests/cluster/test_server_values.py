"""What the chart tells the server: its GPUs, requests, time to stop, adapters and variables."""

import json

import pytest

from modelstage.streaming.tuning import Host, tune
from modelstage.system.sizes import GIB, parse_size
from modelstage_vllm.engine.flags import NAMES, Flags
from tests.cluster.containers import options_of, parameters_of, variables_of
from tests.cluster.kube import CHART, CommandError, example, merged, only, render, run
from tests.cluster.platforms import as_pod
from tests.cluster.values import LEAST, ODD, pod_spec

pytestmark = pytest.mark.cluster

SIZES = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "data-parallel-size-local")


def server_of(changes):
    return pod_spec(changes)["containers"][0]


def vllm_flags(server):
    return Flags(list(parameters_of(server)["arguments"][1:]))


def spellings():
    """The shortest and the longest of each kind, since what lies between is a prefix too."""
    for size in SIZES:
        for is_long in (True, False):
            found = sorted(
                each for each, name in NAMES.items() if name == size and each.startswith("--") == is_long
            )
            yield from dict.fromkeys([found[0], found[-1]])


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--max-model-len", "2", "--enable-expert-parallel", "--trust-remote-code"],
        ["--decode-context-parallel-size=2", "-dcp", "2"],  # It divides the tensor ranks, and adds none.
        ["--data-parallel-rpc-port=2", "--config-format", "hf", "--prefix-caching-hash-algo=sha256"],
        ["-pp", "1", "--data-parallel-size=1"],
        ["-pp", "2", "--pipeline=1"],
    ],
)
def test_four_gpus_are_four_tensor_ranks(flags):
    server = server_of({"server": {"gpus": 4, "extraArgs": flags}})
    assert vllm_flags(server).count("tensor-parallel-size") == vllm_flags(server).local_ranks == 4


def servers_of(nodes, gpus, flags):
    manifests = render(merged(LEAST, {"nodes": nodes, "server": {"gpus": gpus, "extraArgs": flags}}))
    if nodes == 1:
        return only("Deployment", manifests)["spec"]["template"]["spec"]["containers"]
    return [as_pod(manifests, index, "leader")["spec"]["containers"][0] for index in (0, 1)]


@pytest.mark.parametrize("spelling", list(spellings()))
def test_every_spelling_of_a_size_is_counted(spelling):
    with pytest.raises(CommandError, match=r"make 3 ranks, but server\.gpus times nodes is 4"):
        servers_of(1, 4, [spelling, "3"])


@pytest.mark.parametrize(
    ("nodes", "gpus", "flags", "tensor", "pipeline"),
    [
        (1, 4, "--tensor_parallel_size=4", 4, 1),
        (1, 4, "--data_parallel-size=4", 1, 1),
        (1, 4, "-dp 2", 2, 1),
        (1, 8, "-pp=2 -pcp 2", 2, 2),
        (1, 4, "--prefill-context-parallel-size 4", 1, 1),
        (1, 4, "-dp 16 -dpl 2", 2, 1),
        (1, 4, "-dp 16 --data-parallel-rank 0", 4, 1),
        (1, 4, "--config a.yaml -tp 2 -dp 2", 2, 1),
        (1, 1, "--config a.yaml", 1, 1),
        (1, 4, "-tp 8 --distributed-executor-backend ray", 8, 1),
        (1, 4, "-tp 8 -n2", 8, 1),
        (1, 0, "-tp 2", 2, 1),
        (2, 8, "", 8, 2),
        (2, 8, "--data-parallel-size=16", 1, 1),
        (2, 8, "-dp 2", 8, 1),
        (2, 8, "-dp $(LWS_GROUP_SIZE)", 8, 1),
        (2, 8, "-dp 4 -dpl 2", 4, 1),
        (4, 8, "-dp 2", 8, 2),
        (2, 8, "-tp 16", 16, 1),
        (2, 8, "-tp 4", 4, 4),
        (2, 8, "-pp 1", 16, 1),
        (3, 4, "-dp 2", 2, 3),
        (2, 0, "", 1, 2),
        (2, 0, "-tp 2", 2, 2),
        (2, 0, "-dp 2", 1, 1),
    ],
)
def test_the_chart_divides_only_what_is_left(nodes, gpus, flags, tensor, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("max-model-len: 8")
    for server in servers_of(nodes, gpus, flags.split()):
        assert [vllm_flags(server).count(size) for size in SIZES[:2]] == [tensor, pipeline]


@pytest.mark.parametrize(
    ("nodes", "gpus", "flags", "complaint"),
    [
        (1, 4, "-tp=1", "make 1 ranks, but server.gpus times nodes is 4"),
        (1, 1, "-tp 2", "make 2 ranks, but server.gpus times nodes is 1"),
        (2, 8, "-tp 8 -pp 2 -dp 16", "make 256 ranks, but server.gpus times nodes is 16"),
        (2, 8, "-dp 3", "make 3 ranks"),
        (2, 0, "-pp 3", "2 nodes cannot share"),
        (1, 4, "-pp $(STAGES)", "Write a number"),
        (1, 4, "-tp", "Write a number"),
        (1, 4, "--config a.yaml", "Repeat the parallel sizes"),
        (2, 1, "--config=a.yaml", "Repeat the parallel sizes"),
        (2, 1, "-n3", "Remove --nnodes"),
        (2, 1, "--node_rank=0", "Remove --nnodes"),
        (1, 1, "--port 9000", "set service.port"),
        (2, 1, "--por=80", "set service.port"),
        (1, 1, "--host 127.0.0.1", "cannot reach"),
        (1, 1, "--uds=/tmp/socket", "cannot reach"),
        (1, 1, "--ssl-certfile /tls/tls.crt", "plain HTTP"),
        (1, 1, "--listen :9400", "which the sidecar has"),
    ],
)
def test_flags_that_contradict_the_other_values_are_refused(nodes, gpus, flags, complaint):
    with pytest.raises(CommandError, match=complaint):
        servers_of(nodes, gpus, flags.split())


@pytest.mark.parametrize("mode", ["sidecar", "init"])
def test_the_status_port_cannot_be_moved(mode):
    with pytest.raises(CommandError, match="expects its status on port 9400"):
        pod_spec({"fetcher": {"mode": mode}, "extraEnv": [{"name": "MODELSTAGE_LISTEN", "value": ":9500"}]})


def test_flags_that_repeat_the_charts_own_are_accepted():
    (server, _) = servers_of(2, 1, ["--port=8000", "--host", "0.0.0.0", "--nnodes=2", "--listen=:9500"])
    assert vllm_flags(server).port == 8000


def test_no_variable_is_put_into_a_name_or_a_uri():
    text = "s3://models/$(MODELSTAGE_TIMEOUT) $$"
    changes = {
        "model": {"uri": text, "servedName": text},
        "warmCache": {"uri": text},
        "s3": {"endpoint": text},
    }
    spec = pod_spec(changes)
    (fetcher,), (server,) = spec["initContainers"], spec["containers"]
    assert (text, "/mnt/models") in parameters_of(fetcher).values()
    assert vllm_flags(server).value("served-model-name") == text
    assert (options_of(server).warm_cache, options_of(server).endpoint_url) == (text, text)


@pytest.mark.parametrize(
    ("server", "requests"),
    [
        ({"gpus": 0}, {"cpu": "2", "memory": "8Gi"}),
        ({"gpus": 1}, {"cpu": "2", "memory": "8Gi"}),
        ({"gpus": 4}, {"cpu": "16", "memory": "32Gi"}),
        ({"gpus": 4, "resources": {"requests": {"cpu": 3}}}, {"cpu": 3, "memory": "32Gi"}),
        ({"gpus": 4, "resources": {"requests": {"cpu": None}}}, {"memory": "32Gi"}),
        (
            {"gpus": 4, "resources": {"limits": {"cpu": "7500m", "memory": "33G"}}},
            {"cpu": "7500m", "memory": "33G"},
        ),
        (
            {"gpus": 4, "resources": {"limits": {"cpu": 32, "memory": "0.5Ti"}}},
            {"cpu": "16", "memory": "32Gi"},
        ),
        ({"gpus": 4, "resources": {"limits": {"cpu": 8, "memory": 2**34}}}, {"cpu": 8, "memory": 2**34}),
    ],
)
def test_requests_grow_with_the_gpus_and_stay_within_the_limits(server, requests):
    assert server_of({"server": server})["resources"]["requests"] == requests


@pytest.mark.parametrize("mode", ["sidecar", "init"])
@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_the_default_request_holds_a_load_on_a_large_node(gpus, mode):
    server = server_of({"server": {"gpus": gpus}, "fetcher": {"mode": mode}})
    reader = tune(Host(cores=192, memory=1000 * GIB), {}, None, ranks=gpus, total=141 * GIB).memory
    head_start = options_of(server).head_start if mode == "init" else 0
    assert (2 + 3 * gpus) * GIB + reader + head_start <= parse_size(server["resources"]["requests"]["memory"])


def test_the_70b_example_is_what_its_comments_say():
    manifests = render(example("llama-70b-values.yaml"))
    spec = only("Deployment", manifests)["spec"]["template"]["spec"]
    (server,) = spec["containers"]
    assert vllm_flags(server).local_ranks == server["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert vllm_flags(server).value("served-model-name") == "llama-3.3-70b"
    assert server["resources"]["requests"] == {"cpu": "16", "memory": "32Gi"}
    assert options_of(server).grace_period > 400
    assert {"ScaledObject", "PodDisruptionBudget", "NetworkPolicy"} < {each["kind"] for each in manifests}


@pytest.mark.parametrize(
    ("changes", "total", "sleep", "grace"),
    [
        ({}, 300, "5", 285),
        ({"terminationGracePeriodSeconds": 1200000, "preStopSeconds": 30}, 1200000, "30", 1199960),
        ({"terminationGracePeriodSeconds": 11, "preStopSeconds": 0}, 11, None, 1),
        ({"server": {"extraArgs": ["--grace-period", "7"]}}, 300, "5", 7),
        ({"terminationGracePeriodSeconds": 13, "server": {"extraArgs": ["--grace-period=3"]}}, 13, "5", 3),
        ({"extraEnv": [{"name": "MODELSTAGE_GRACE_PERIOD", "value": "8"}]}, 300, "5", 8),
        ({"server": {"extraEnv": [{"name": "MODELSTAGE_GRACE_PERIOD", "value": "9"}]}}, 300, "5", 9),
    ],
)
def test_requests_get_what_the_sleep_and_the_exit_leave_of_the_grace(changes, total, sleep, grace):
    group = render(merged(LEAST, changes | {"nodes": 2}))
    for spec in (pod_spec(changes), *(as_pod(group, index, "leader")["spec"] for index in (0, 1))):
        (server,) = spec["containers"]
        assert spec["terminationGracePeriodSeconds"] == total
        assert server.get("lifecycle") == (sleep and {"preStop": {"exec": {"command": ["sleep", sleep]}}})
        assert options_of(server).grace_period == grace


def test_a_grace_that_leaves_requests_no_time_is_refused():
    with pytest.raises(CommandError, match="leaves no time for requests"):
        pod_spec({"terminationGracePeriodSeconds": 15})


def test_a_server_that_fails_its_probe_does_not_get_the_whole_grace():
    server = server_of({})
    assert [
        server[probe]["terminationGracePeriodSeconds"] for probe in ("startupProbe", "livenessProbe")
    ] == [30, 30]


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"server": {"extraArgs": ["--grace-period=600"]}}, "--grace-period of 600 s does not fit"),
        ({"httpRoute": {"enabled": True, "parentRefs": [{"name": "a"}]}}, "may cut long answers"),
        ({"autoscaling": {"enabled": True}}, "only if your Prometheus scrapes"),
        ({"ingress": {"enabled": True}}, "No server.apiKey.secret"),
    ],
)
def test_the_notes_warn_of_what_the_chart_cannot_mend(changes, note):
    def notes(values):
        command = ("helm", "install", "llm", CHART, "--dry-run=client", "--values", "-")
        return run(*command, stdin=json.dumps(values)).partition("\nNOTES:\n")[2]

    assert note in notes(merged(LEAST, changes))
    assert note not in notes(merged(LEAST, {"server": {"gpus": 4, "extraArgs": ["--grace-period=60"]}}))


def test_adapters_get_their_flags_and_room_on_the_nodes_disk():
    uri = f"s3://models/{ODD} $(MODELSTAGE_TIMEOUT)"
    spec = pod_spec({"adapters": {"uri": uri}})
    (server,) = spec["containers"]
    assert (parameters_of(server)["adapters"], options_of(server).adapters_size) == (uri, 10 * GIB)
    assert server["resources"]["requests"]["ephemeral-storage"] == "10Gi"
    # HOME, and so the cache directory.
    assert {"name": "tmp", "mountPath": "/tmp"} in server["volumeMounts"]
    assert {"name": "tmp", "emptyDir": {}} in spec["volumes"]
    assert "adapters" not in str(spec["initContainers"]) + str(pod_spec({"adapters": {"size": "1Gi"}}))


@pytest.mark.parametrize("kind", ["requests", "limits"])
def test_the_users_own_ephemeral_storage_is_kept(kind):
    changes = {"adapters": {"uri": "s3://models/adapters", "size": "50Gi"}}
    server = server_of(changes | {"server": {"resources": {kind: {"ephemeral-storage": "20Gi"}}}})
    assert "--adapters-size=50Gi" in server["args"]
    assert "50Gi" not in str(server["resources"])


def test_a_containers_own_variables_win_and_no_name_is_listed_twice():
    def env(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    changes = {
        "extraEnv": env(A="both", B="$(A)!", MODELSTAGE_TIMEOUT="7"),
        "server": {"extraEnv": env(A="server", S="1")},
        "fetcher": {"extraEnv": env(F="1", MODELSTAGE_TIMEOUT="9")},
        "nodeCache": {"existingClaim": "cache", "prefetch": {"enabled": True}},
    }
    manifests = render(merged(LEAST, changes))
    spec, prefetch = (
        only(kind, manifests)["spec"]["template"]["spec"] for kind in ("Deployment", "DaemonSet")
    )
    found = []
    for container in (*spec["containers"], *spec["initContainers"], *prefetch["containers"]):
        variables = variables_of(container)
        assert len(variables) == len(container["env"])
        found.append([variables.get(name) for name in ("B", "S", "F", "MODELSTAGE_TIMEOUT")])
    assert found == [["server!", "1", None, "7"], ["both!", None, "1", "9"], ["both!", None, "1", "9"]]


def test_a_gpu_limit_of_the_users_decides_the_ranks():
    server = server_of({"server": {"gpus": 4, "resources": {"limits": {"nvidia.com/gpu": 2}}}})
    assert vllm_flags(server).local_ranks == server["resources"]["limits"]["nvidia.com/gpu"] == 2
