"""Upgrades: from another version's defaults, of a demand, and to an autoscaler."""

import hashlib
import json
import shutil

import pytest
import yaml

from tests.cluster.kube import CHART, CommandError, merged, only, render, run
from tests.cluster.values import FLEET, LEAST, OPT_INS

pytestmark = pytest.mark.cluster

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
# No node matches, so the pods cost nothing.
IDLE = LEAST | {"nodeSelector": {"no": "node"}}


def test_a_change_of_the_defaults_raises_their_format():
    """If this fails, raise valuesFormat in values.yaml and templates/validate/values.yaml, and then here."""
    fingerprint = hashlib.sha256(json.dumps(DEFAULTS, sort_keys=True).encode()).hexdigest()[:8]
    assert (DEFAULTS["valuesFormat"], fingerprint) == (3, "fd4abc34")


@pytest.mark.parametrize(
    "lacking",
    [["valuesFormat"], ["valuesFormat", "nodeCache", "adapters", "networkPolicy", "autoscaling"]],
    ids=["0.2.0", "0.1.0"],
)
def test_reusing_another_versions_defaults_fails_and_the_way_on_works(namespace, tmp_path, lacking):
    old = tmp_path / "chart"
    (old / "templates").mkdir(parents=True)
    shutil.copy(CHART / "Chart.yaml", old)
    defaults = {key: value for key, value in DEFAULTS.items() if key not in lacking}
    changed = {"model": {"expectDigest": "", "signedBy": []}, "warmCache": {"readOnly": False}}
    (old / "values.yaml").write_text(json.dumps(merged(defaults, changed)))
    namespace.install("llm", IDLE, chart=old)

    with pytest.raises(CommandError, match="Use --reset-then-reuse-values"):
        run("helm", "upgrade", "llm", CHART, "--namespace", namespace.name, "--reuse-values")
    namespace.upgrade("llm", {})
    assert LEAST["model"]["uri"] in namespace.kubectl("get", "deployment/llm", "--output=json")
    run("helm", "upgrade", "llm", CHART, "--namespace", namespace.name, "--reuse-values")


@pytest.mark.parametrize("key", ["httpRoute.paths", "preStopSeconds", "monitoring.alerts.stuckStartFor"])
def test_a_default_that_is_needed_cannot_be_removed(key):
    with pytest.raises(CommandError, match=f"{key} is null"):
        render(LEAST, f"--set={key}=null")


def test_an_upgrade_drops_a_demand_only_when_it_is_told_to(namespace):
    def demanded():
        return "--verify=require" in namespace.kubectl("get", "deployment/llm", "--output=json")

    namespace.install("llm", merged(IDLE, {"model": {"verify": "require"}}))
    with pytest.raises(CommandError, match=r"model\.verify is empty"):
        namespace.upgrade("llm", {}, "--set=model.verify=")
    assert demanded()
    namespace.upgrade("llm", {}, "--set=model.verify=null")
    assert not demanded()


def test_selectors_are_those_of_the_first_release():
    """Kubernetes refuses to change a Deployment's."""
    manifests = render(merged(LEAST, FLEET))
    released = {"app.kubernetes.io/name": "modelstage", "app.kubernetes.io/instance": "llm"}
    assert only("Deployment", manifests)["spec"]["selector"] == {"matchLabels": released}
    assert only("Service", manifests)["spec"]["selector"] == released


@pytest.mark.parametrize(
    ("workload", "nodes", "flags"),
    [
        ("deployment/llm", 1, []),
        ("deployment/llm", 1, ["--server-side=false"]),
        ("leaderworkerset/llm-group", 2, []),
    ],
    ids=["server-side", "client-side", "group"],
)
def test_turning_autoscaling_on_keeps_the_replicas(namespace, workload, nodes, flags):
    def after_upgrade(changes):
        namespace.upgrade("llm", changes, *flags)
        return namespace.get(workload)["spec"]["replicas"]

    namespace.install("llm", IDLE | {"replicas": 3, "nodes": nodes}, *flags)
    assert after_upgrade(OPT_INS) == 3
    kinds = "scaledobjects,poddisruptionbudgets,networkpolicies,ingresses"
    assert len(namespace.get(kinds)["items"]) == len(OPT_INS)
    assert after_upgrade({"podLabels": {"a": "1"}}) == 3

    # What the autoscaler does, and what a later upgrade must leave alone.
    namespace.kubectl("scale", workload, "--replicas=2")
    assert after_upgrade({"podLabels": {"a": "2"}}) == 2
    assert after_upgrade({"podLabels": {"a": "3"}}) == 2
