"""What the chart makes of `nodeCache`, `warmCache` and `headStart`."""

from pathlib import Path

import pytest

from modelstage.streaming.tuning import Host, tune
from modelstage.system.sizes import GIB
from tests.cluster.containers import options_of, parameters_of
from tests.cluster.kube import CommandError, merged, only, render
from tests.cluster.values import EVERYTHING, LEAST, OPENSHIFT, pod_spec

pytestmark = pytest.mark.cluster

CLAIM = {"existingClaim": "123"}
HOST_PATH = {"hostPath": "/mnt/nvme/a: b #{{ c }}"}
PREFETCH = {"nodeCache": CLAIM | {"prefetch": {"enabled": True}}}
WARM = {"uri": "s3://caches/llm"}
SIGNED = {"model": {"signedBy": [{"secret": "keys", "key": "a.pub"}]}}
ON_A_VOLUME = {"extraVolumeMounts": [{"name": "cache", "mountPath": "/mnt/cache/", "readOnly": True}]}
MODES = pytest.mark.parametrize("mode", ["sidecar", "init"])


def prefetch_spec(changes):
    manifests = render(merged(merged(LEAST, PREFETCH), changes))
    return only("DaemonSet", manifests)["spec"]["template"]["spec"]


def writable_volume(spec, container, folder):
    (mount,) = (each for each in container["volumeMounts"] if Path(each["mountPath"]) == folder)
    assert not mount.get("readOnly")
    (volume,) = (each for each in spec["volumes"] if each["name"] == mount["name"])
    return volume


def test_the_server_can_take_and_free_a_sidecars_head_start():
    spec = pod_spec({})
    fetchers, servers = (
        writable_volume(spec, each, options_of(each).head_start_dir)
        for each in spec["initContainers"] + spec["containers"]
    )
    assert (servers, servers["emptyDir"]["medium"]) == (fetchers, "Memory")


@MODES
def test_the_default_head_start_does_not_narrow_the_window_of_eight_ranks(mode):
    (server,) = pod_spec({"fetcher": {"mode": mode}, "server": {"gpus": 8}})["containers"]
    tuning = tune(Host(cores=192, memory=1000 * GIB), {}, None, ranks=8, total=141 * GIB)
    assert tuning.window <= options_of(server).head_start == 4 * GIB


@MODES
@pytest.mark.parametrize(
    ("cache", "source"),
    [
        (CLAIM, {"persistentVolumeClaim": {"claimName": "123"}}),
        (HOST_PATH, {"hostPath": {"path": HOST_PATH["hostPath"], "type": "DirectoryOrCreate"}}),
    ],
    ids=["claim", "hostPath"],
)
def test_both_containers_write_to_the_cache_under_one_limit(mode, cache, source):
    spec = pod_spec({"fetcher": {"mode": mode}, "nodeCache": cache | {"size": "1.5Gi"}})
    for container in (spec["initContainers"][-1], *spec["containers"]):
        options = options_of(container)
        assert writable_volume(spec, container, options.node_cache).items() > source.items()
        assert options.node_cache_size == 1.5 * GIB


def test_nothing_runs_as_root_on_a_folder_that_exists():
    cache = HOST_PATH | {"createHostPath": False, "prefetch": {"enabled": True}}
    manifests = render(merged(LEAST, {"nodeCache": cache}))
    for kind in ("Deployment", "DaemonSet"):
        spec = only(kind, manifests)["spec"]["template"]["spec"]
        assert "runAsUser" not in str(spec)
        assert [each["hostPath"]["type"] for each in spec["volumes"] if "hostPath" in each] == ["Directory"]


@pytest.mark.parametrize(
    ("changes", "flags"),
    [({}, OPENSHIFT), (EVERYTHING, ()), ({"nodes": 2}, ())],
    ids=["openshift", "everything", "group"],
)
def test_a_claim_and_prefetch_are_accepted_under_restricted(namespace, changes, flags):
    manifests = render(merged(merged(LEAST, PREFETCH), changes), *flags, namespace=namespace.name)
    namespace.dry_run(*manifests)
    context = only("DaemonSet", manifests)["spec"]["template"]["spec"]["securityContext"]
    assert not {"runAsUser", "runAsGroup", "fsGroup"} & set(context)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"nodeCache": CLAIM | HOST_PATH}, "both set"),
        ({"nodeCache": {"size": "1Gi"}}, "need a volume"),
        ({"nodeCache": {"prefetch": {"enabled": True}}}, "need a volume"),
        ({"nodeCache": {"hostPath": "cache"}}, "nodeCache.hostPath"),
        ({"nodeCache": {"hostPath": "/"}}, "nodeCache.hostPath"),
        ({"nodeCache": {"hostPath": "/mnt/.."}}, "nodeCache.hostPath"),
        ({"nodeCache": CLAIM | {"size": "500"}}, "nodeCache.size"),
        ({"nodeCache": CLAIM | {"prefetch": {"extraModels": ["--anonymous"]}}}, "extraModels"),
        (PREFETCH | {"model": {"uri": "file:///models/llm"}}, "is a folder"),
        ({"warmCache": WARM, "nodes": 2}, "warm cache needs nodes: 1"),
        ({"server": {"extraArgs": ["--warm-cache", "s3://a/b"]}, "nodes": 2}, "warm cache needs nodes: 1"),
        ({"warmCache": WARM, "server": {"extraArgs": ["--warm-cache=s3://a/b"]}}, "different places"),
        ({"warmCache": WARM, "extraEnv": [{"name": "MODELSTAGE_WARM_CACHE", "value": "/a"}]}, "different"),
        ({"warmCache": {"uri": "/mnt/cache2"}} | ON_A_VOLUME, "is on no volume"),
        ({"warmCache": {"uri": "/mnt/cache/a", "readOnly": False}} | ON_A_VOLUME, "mounted read-only"),
        ({"warmCache": WARM, "model": {"expectDigest": "sha256:" + "0" * 64}}, "set model.signedBy"),
        ({"warmCache": WARM | {"readOnly": False}} | SIGNED, "Set warmCache.signKey.secret"),
        ({"warmCache": WARM | {"signKey": {"secret": "a"}}}, "for a release that publishes"),
    ],
)
def test_what_could_not_work_is_not_rendered(changes, complaint):
    with pytest.raises(CommandError, match=complaint):
        render(merged(LEAST, changes))


@pytest.mark.parametrize(
    "changes", [{"warmCache": WARM} | SIGNED, {"warmCache": {"uri": "/mnt/cache"}} | ON_A_VOLUME]
)
def test_a_warm_cache_is_only_read_by_default(changes):
    options = options_of(pod_spec(changes)["containers"][0])
    assert (options.warm_cache, options.warm_cache_read_only) == (changes["warmCache"]["uri"], True)


def test_only_a_publishers_server_has_the_private_key():
    cache = WARM | {"readOnly": False, "signKey": {"secret": "signing"}}
    changes = SIGNED | PREFETCH | {"warmCache": cache}
    spec = pod_spec(changes)
    (server,) = spec["containers"]
    options = options_of(server)
    assert not options.warm_cache_read_only
    (mount,) = (each for each in server["volumeMounts"] if each["mountPath"] == str(options.sign_key.parent))
    secret = {"secretName": "signing", "items": [{"key": "key.pem", "path": options.sign_key.name}]}
    assert {"name": mount["name"], "secret": secret} in spec["volumes"]
    assert mount["name"] not in str(spec["initContainers"]) + str(prefetch_spec(changes))


def test_prefetch_asks_the_same_store_for_the_same_files_as_the_fetcher():
    flags = ["--exclude", "*.md", "--weights=hf", "--head-start", "1Gi", "--ignore-index", "--timeout", "7"]
    changes = merged(EVERYTHING, {"fetcher": {"extraArgs": flags}, "nodeCache": CLAIM | {"size": "9Gi"}})
    spec, (fetcher,) = prefetch_spec(changes), pod_spec(changes)["initContainers"]
    (prefetch,) = spec["containers"]
    ours, theirs = vars(options_of(prefetch)), vars(options_of(fetcher))
    assert {name for name in ours if ours[name] != theirs[name]} == {
        "state_dir",
        "head_start",
        "head_start_dir",
    }
    assert prefetch["envFrom"] == fetcher["envFrom"]
    assert {each["name"] for each in prefetch["volumeMounts"]} == {each["name"] for each in spec["volumes"]}


def test_more_models_stay_text_and_follow_the_one_that_is_pinned():
    odd = 's3://models/a: "b" #c {{ fail "d" }} $(MODELSTAGE_TIMEOUT) $$\n---'
    models = [odd, LEAST["model"]["uri"], "s3://models/small"]
    (prefetch,) = prefetch_spec({"nodeCache": {"prefetch": {"extraModels": models}}})["containers"]
    assert ("s3://models/llm", odd, "s3://models/small") in parameters_of(prefetch).values()


def test_prefetch_runs_where_the_servers_may_unless_it_has_nodes_of_its_own():
    nodes = {"preferredDuringSchedulingIgnoredDuringExecution": []}
    servers = {
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "affinity": {"nodeAffinity": nodes, "podAntiAffinity": nodes},
    }
    assert prefetch_spec(servers).items() > (servers | {"affinity": {"nodeAffinity": nodes}}).items()
    own = {"nodeSelector": {"disk": "1"}, "tolerations": [{"operator": "Exists"}]}
    spec = prefetch_spec(servers | {"nodeCache": {"prefetch": own}})
    assert spec.items() > own.items()
    assert "affinity" not in spec


def test_nothing_takes_a_prefetch_pod_for_a_server():
    manifests = render(merged(LEAST, PREFETCH | {"monitoring": {"enabled": True}}))
    labels = only("DaemonSet", manifests)["spec"]["template"]["metadata"]["labels"]
    selectors = [only("Service", manifests)["spec"]["selector"]]
    for kind in ("Deployment", "PodMonitor", "DaemonSet"):
        selectors.append(only(kind, manifests)["spec"]["selector"]["matchLabels"])
    assert [selector.items() <= labels.items() for selector in selectors] == [False, False, False, True]
