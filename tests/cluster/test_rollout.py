"""A rolling update under load, in real pods.

The old pod is the one that test_serving.py has used, so this costs one more start of an engine. The new pod
also shows that it runs the first one's warm cache, and that its containers may be different users.
"""

import json

import pytest

from testbed.process import wait_until
from tests.cluster.clients import load_on
from tests.cluster.kube import eventually
from tests.cluster.pods import START_SECONDS, Pod
from tests.cluster.settings import API_KEY, TWO_USERS

pytestmark = pytest.mark.cluster

# The chart's preStopSeconds.
SLEEP_SECONDS = 5
# An answer of so many tokens outlasts the sleep, and so needs the drain.
LONG = 800


@pytest.fixture(scope="module")
def rollout(release):
    old, namespace = release.pod, release.pod.namespace
    eventually(lambda: "warm_cache_published" in old.logs("server"), "the warm cache")
    template = {"metadata": {"labels": {"generation": "2"}}, "spec": TWO_USERS}
    with load_on(namespace, 3, API_KEY) as (clients, pool):
        namespace.kubectl("patch", "deployment/llm", "--patch", json.dumps({"spec": {"template": template}}))
        new = Pod.labelled(namespace, "generation=2")
        wait_until(lambda: old.name in clients.deleted, START_SECONDS, what="the old pod's deletion")
        long_ones = [pool.submit(clients.ask, old.name, LONG) for _ in range(2)]
        eventually(lambda: old.status()["phase"] == "draining", "the sidecar to report the drain")
        for each in long_ones:
            each.result()
        eventually(lambda: old.name in clients.gone, "the old pod to go")
        eventually(lambda: any(each.pod == new.name for each in clients.answers), "the new pod to answer")
    return old, new, clients


def test_a_rolling_update_under_load_loses_no_request(rollout):
    old, _, clients = rollout
    assert [each for each in clients.answers if each.received != each.asked] == []
    deleted = clients.deleted[old.name]
    of_old = [each for each in clients.answers if each.pod == old.name]
    assert any(each.ended < deleted for each in of_old)
    # Well beyond the sleep, and beyond the 5 s that vLLM would get without a drain.
    last = max(each.ended for each in of_old)
    assert last > deleted + SLEEP_SECONDS + 5
    # It did not wait out its grace of five minutes.
    assert clients.gone[old.name] < last + 30


def test_the_new_pod_runs_the_warm_cache_that_the_old_one_signed(rollout):
    _, new, _ = rollout
    assert new.status()["warm_cache"] == "hit"


def test_containers_of_two_users_share_their_files_with_each_other_alone(rollout):
    _, new, _ = rollout
    assert new.exec("fetcher", "id", "-u") != new.exec("server", "id", "-u")
    # The sidecar reads the server's record, and the server has read the sidecar's pieces.
    assert new.status()["ranks"]["0"]["head_start_bytes"] > 0
    assert new.open_to_others("/var/lib/modelstage", "/mnt/head-start") == []
