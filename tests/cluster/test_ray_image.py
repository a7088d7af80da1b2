"""Dockerfile.ray in a real pod. KubeRay's operator is not installed, so the test adds what it would."""

import secrets

import pytest

from tests.cluster.kube import eventually
from tests.cluster.platforms import pod
from tests.cluster.pods import Pod
from tests.cluster.settings import ARBITRARY_USER, ENGINE_ENV, setting
from tests.server.ray.examples import kuberay

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

SETTINGS = {
    # What KubeRay makes of `authOptions`.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Everything stays on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_raylet_start_wait_time_s": "300",
}
# Without that file, Ray asks the clouds' metadata addresses where it runs.
START = (
    "echo {} >~/ray_bootstrap_config.yaml && ray start --head --block --num-cpus=0"
    " --object-store-memory=200000000 --dashboard-agent-listen-port=52365 --dashboard-agent-grpc-port=52366"
    " --metrics-export-port=8080 --runtime-env-agent-port=52367"
)
# The programs and routes of KubeRay 1.7: a Serve worker's probe, and the wait of a job's submitter.
PROBE = "wget -q -T 5 -O- http://localhost:52365/api/local_raylet_healthz | grep success"
WAIT = "import urllib.request as u; print(u.urlopen('http://localhost:8265/api/gcs_healthz').read())"
JOB = "import modelstage_vllm.ray.callback, ray.data.llm, ray.serve.llm; print('all', 'imported')"


def test_the_probe_passes_and_a_submitted_job_runs(namespace):
    manifests = kuberay("ray-job.yaml")
    spec = manifests["RayJob"]["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    spec["securityContext"] |= ARBITRARY_USER
    spec["containers"][0] |= {
        "image": setting("CLUSTER_RAY_IMAGE"),
        "command": ["/bin/bash", "-c", START],
        "env": ENGINE_ENV + [{"name": name, "value": value} for name, value in SETTINGS.items()],
        "resources": {},
        "readinessProbe": {"exec": {"command": ["bash", "-c", PROBE]}, "timeoutSeconds": 10},
    }
    namespace.apply(manifests["ConfigMap"], pod(spec))
    head = Pod.labelled(namespace, "app=llm")
    head.wait_until_ready()

    def submitter(script: str) -> str:
        return head.exec("ray-head", "bash", "-c", script)

    eventually(lambda: "success" in submitter(f'python -c "{WAIT}" || true'), "the dashboard", 120)
    assert "all imported" in submitter(
        f'ray job submit --address http://localhost:8265 -- python3 -c "{JOB}"'
    )
