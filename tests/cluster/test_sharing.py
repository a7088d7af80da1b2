"""Two tensor ranks in one pod, with a model that is larger than the window."""

import json
import re

import pytest

from testbed.models import LlamaSize, llama, weight_bytes
from tests.cluster.pods import Pod
from tests.cluster.settings import ENGINE_ENV, ENGINE_FLAGS, ONE_THREAD, chart_values

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

SIZE = LlamaSize(hidden=1024, intermediate=4096, layers=12, heads=8, shards=3)  # 600 MB.
RANKS_ENV = [
    *ONE_THREAD,
    # The image has no compiler, which tensor ranks ask for even under --enforce-eager.
    {"name": "TORCHDYNAMO_DISABLE", "value": "1"},
]


@pytest.mark.parametrize("mode", ["sidecar", "init"])
def test_the_ranks_share_one_read(namespace, images, cluster_store, mode):
    changes = {
        "fetcher": {"mode": mode},
        "headStart": {"size": "320Mi"},
        "server": {
            "extraArgs": [*ENGINE_FLAGS, "--tensor-parallel-size=2", "--dtype=float32"],
        },
        "extraEnv": ENGINE_ENV + RANKS_ENV,
    }
    namespace.install("llm", chart_values(images, cluster_store.bucket().upload(llama(SIZE)), changes))
    pod = Pod.of_release(namespace, "llm")
    pod.wait_until_ready()

    received = int(re.search(r"eth0:\s*(\d+)", pod.exec("server", "cat", "/proc/net/dev"))[1])
    assert 1 < received / weight_bytes(llama(SIZE)) < 1.1, pod.logs("server")
    assert pod.bytes_from("neighbour") > 0
    assert ".piece" not in pod.exec("server", "ls", "-R", "/mnt")
    answer = json.loads(pod.request(8000, "/v1/completions", {"prompt": "a", "max_tokens": 1}))
    assert answer["usage"]["completion_tokens"] == 1
