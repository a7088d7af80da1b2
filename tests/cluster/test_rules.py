"""The alerts and the dashboard, on series written for the purpose."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.cluster.dashboard import panel_queries
from tests.cluster.kube import only, render, run

pytestmark = pytest.mark.cluster

CASES = Path(__file__).with_name("alert_cases.yaml")


@pytest.fixture(scope="module")
def rules():
    values = {"model": {"uri": "s3://models/llm"}, "monitoring": {"enabled": True}}
    return only("PrometheusRule", render(values))["spec"]


def test_alerts_fire_when_they_should_and_not_otherwise(rules, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    assert "SUCCESS" in run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    assert "SUCCESS" in run("promtool", "test", "rules", shutil.copy(CASES, tmp_path))


def test_every_alert_has_a_firing_case_and_a_quiet_one(rules):
    alerts = {rule["alert"] for group in rules["groups"] for rule in group["rules"]}
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == alerts
    assert {check["alertname"] for check in checks if not check["exp_alerts"]} == alerts


@pytest.mark.parametrize("panel", ["Retries", "Errors"])
def test_fault_panels_add_pods_but_not_ports(panel, tmp_path):
    # The other panels are checked on a real pod, where these two have nothing to show.
    series = (
        f'modelstage_{panel.lower()}_total{{{{namespace="ml", pod="{{}}", endpoint="{{}}", reason="x"}}}}'
    )
    case = {
        "input_series": [
            {"series": series.format(pod, port), "values": str(count)}
            for pod, count in [("a", 2), ("b", 3)]
            for port in ["status", "http"]
        ],
        "interval": "1m",
        "promql_expr_test": [
            {"expr": panel_queries("ml")[panel], "exp_samples": [{"labels": '{reason="x"}', "value": 5}]}
        ],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "case.yaml")
