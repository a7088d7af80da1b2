"""The variables that docs/kubernetes.md lists, and what makes a pod fit a small CPU node."""

import os
from dataclasses import dataclass

import pytest

from tests.cluster.kube import Manifest, merged

# Of the kind that OpenShift assigns, and in no passwd file.
ARBITRARY_USER = {"runAsUser": 1000870001, "runAsGroup": 0}
# A patch for a pod's spec, after which its containers have only the fsGroup in common.
TWO_USERS = {
    "securityContext": {"fsGroup": 1000870000},
    "initContainers": [{"name": "fetcher", "securityContext": {"runAsUser": 2001, "runAsGroup": 3001}}],
    "containers": [{"name": "server", "securityContext": {"runAsUser": 2002, "runAsGroup": 3002}}],
}
MODEL = "SmolLM2-135M-Instruct"
API_KEY = "key-for-this-test"
WARM_CACHE = {"uri": "s3://models/warm-cache"}

ENGINE_FLAGS = ["--max-model-len=256", "--enforce-eager"]
# For long answers. A pod needs the same flags as the one whose warm cache it takes.
RELEASE_FLAGS = ["--max-model-len=1024", "--enforce-eager"]
ENGINE_RESOURCES = {"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"memory": "8Gi"}}
ENGINE_ENV = [
    {"name": name, "value": value}
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }.items()
]
# For engines that share the node's cores.
ONE_THREAD = [
    {"name": "VLLM_CPU_OMP_THREADS_BIND", "value": "nobind"},
    {"name": "OMP_NUM_THREADS", "value": "1"},
]


def setting(name: str) -> str:
    if not os.environ.get(name):
        pytest.fail(f"Set {name}. docs/kubernetes.md says how.", pytrace=False)
    return os.environ[name]


@dataclass(frozen=True)
class Images:
    fetcher: str
    server: str


@dataclass(frozen=True)
class Published:
    """A signed model in the store."""

    uri: str
    digest: str
    public_key: str
    private_key: str


def chart_values(images: Images, uri: str, changes: Manifest | None = None) -> Manifest:
    """Values for a namespace that has the Secret `s3-credentials` and the ConfigMap `store-ca`."""
    values = {
        "model": {"uri": uri},
        "s3": {
            "credentialsSecret": "s3-credentials",
            "caBundles": [{"configMap": "store-ca", "key": "ca.crt"}],
        },
        "images": {"fetcher": images.fetcher, "server": images.server},
        "server": {"gpus": 0, "extraArgs": ENGINE_FLAGS, "resources": ENGINE_RESOURCES},
        "headStart": {"size": "512Mi"},
        "extraEnv": ENGINE_ENV,
        "podSecurityContext": ARBITRARY_USER,
    }
    return merged(values, changes or {})


def fit_to_cpu(pod: Manifest, images: Images) -> Manifest:
    """An example's pod with the images under test, no GPU, and the store's CA in /etc/store-ca."""
    spec = pod["spec"]
    spec["securityContext"] = spec.get("securityContext", {}) | ARBITRARY_USER
    (server,) = spec["containers"]
    server |= {"image": images.server, "resources": ENGINE_RESOURCES}
    server["args"] = server["args"] + ENGINE_FLAGS
    server["env"] = server.get("env", []) + ENGINE_ENV
    for fetcher in spec.get("initContainers", []):
        fetcher["image"] = images.fetcher
    for each in (*spec.get("initContainers", []), server):
        each["volumeMounts"] = [*each["volumeMounts"], {"name": "ca", "mountPath": "/etc/store-ca"}]
    spec["volumes"].append({"name": "ca", "configMap": {"name": "store-ca"}})
    return pod
