"""The alerts and the dashboard, on series written for the purpose."""

import re
from pathlib import Path

import pytest
import yaml

from modelstage.errors import Reason
from modelstage.status.records import PHASES
from testbed.process import ROOT
from tests.cluster.dashboard import panel_queries
from tests.cluster.kube import merged, only, render, run
from tests.cluster.promtool import answers, passes
from tests.cluster.values import LEAST

pytestmark = pytest.mark.cluster

TEXT = Path(__file__).with_name("alert_cases.yaml").read_text()
# To YAML, a series such as 0x60 is a hexadecimal number.
CASES = yaml.safe_load(re.sub(r"values: (0x\d+)\}", r"values: '\1'}", TEXT))["tests"]


def rules_with(alerts):
    return only("PrometheusRule", render(merged(LEAST, {"monitoring": {"enabled": True, "alerts": alerts}})))[
        "spec"
    ]


def by_name(rules):
    return {rule["alert"]: rule for group in rules["groups"] for rule in group["rules"]}


@pytest.fixture(scope="module")
def rules():
    return rules_with({})


def test_promtool_has_no_complaint(rules, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    assert "SUCCESS" in run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yaml")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_alerts_fire_when_they_should_and_not_otherwise(rules, case, tmp_path):
    assert passes([case], tmp_path, rules)


def test_every_alert_has_a_firing_case_a_quiet_one_and_a_row_in_the_manual(rules):
    checks = [check for case in CASES for check in case.get("alert_rule_test", [])]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == set(by_name(rules))
    assert {check["alertname"] for check in checks if not check["exp_alerts"]} == set(by_name(rules))
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert dict(re.findall(r"^\| `(Modelstage\w+)` \| (\w+) ", manual, re.MULTILINE)) == {
        name: rule["labels"]["severity"] for name, rule in by_name(rules).items()
    }


def test_the_rules_name_phases_and_reasons_that_exist(rules):
    text = " ".join(rule["expr"] for rule in by_name(rules).values())
    assert set("|".join(re.findall(r'phase=~?"(.*?)"', text)).split("|")) <= {*PHASES, "failed"}
    (pattern,) = set(re.findall(r'reason=~"(.*?)"', text))
    slugs = [reason.slug for reason in Reason]
    # The reasons of verification stand together. signature_unsupported is about a request to the store.
    expected = slugs[slugs.index("content_mismatch") : slugs.index("file_unsigned") + 1]
    assert [slug for slug in slugs if re.fullmatch(pattern, slug)] == expected


def test_every_rule_takes_labels_and_a_runbook():
    labels = {"team": "a: b", "severity": "info"}
    for name, rule in by_name(
        rules_with({"labels": labels, "runbookUrl": "https://a.example/b #{alert}"})
    ).items():
        assert (rule["labels"], rule["annotations"]["runbook_url"]) == (
            labels,
            f"https://a.example/b #{name}",
        )


def test_pods_of_the_users_choice_may_serve_several_models(tmp_path):
    series = 'modelstage_base_model_info{{namespace="ml", pod="{}", name="{}", revision="{}"}}'
    pods = [("a", "chat", "1"), ("b", "chat", "2"), ("c", "code", "3"), ("d", "code", "3")]
    query = by_name(rules_with({"pods": ".+"}))["ModelstageRevisionsDiffer"]["expr"]
    assert answers(
        {series.format(*pod): 1 for pod in pods}, {query: {'{namespace="ml", name="chat"}': 2}}, tmp_path
    )


@pytest.mark.parametrize("panel", ["Retries", "Errors"])
def test_fault_panels_add_pods_but_not_ports(panel, tmp_path):
    # The other panels are checked on a real pod, where these two have nothing to show.
    name = f"modelstage_{panel.lower()}_total"
    series = {
        f'{name}{{namespace="ml", pod="{pod}", endpoint="{port}", reason="x"}}': count
        for pod, count in [("a", 2), ("b", 3)]
        for port in ["status", "http"]
    }
    assert answers(series, {panel_queries("ml")[panel]: {'{reason="x"}': 5}}, tmp_path)


def test_the_dashboard_filters_by_the_base_model_and_keeps_a_pod_that_has_none_yet(tmp_path):
    series = {'modelstage_model_info{namespace="ml", pod="b", source="s3://m/adapters/chat"}': 1}
    for pod, model, serving, seconds in [("a", "chat", 1, 10), ("b", "code", 1, 30), ("new", None, 0, 5)]:
        for port in ("status", "http"):
            labels = f'namespace="ml", pod="{pod}", endpoint="{port}"'
            series[f"modelstage_load_progress_ratio{{{labels}}}"] = serving
            series[f'modelstage_phase{{{labels}, phase="serving"}}'] = serving
            for phase in ("booting", "loading"):
                series[f'modelstage_phase_duration_seconds{{{labels}, phase="{phase}"}}'] = seconds
            if model:
                series[f'modelstage_base_model_info{{{labels}, name="{model}"}}'] = 1

    def pods(**values):
        return {f'{{namespace="ml", pod="{pod}"}}': value for pod, value in values.items()}

    every, chat = panel_queries("ml"), panel_queries("ml", "chat")
    expected = {
        every["Progress"]: pods(a=1, b=1, new=0),
        chat["Progress"]: pods(a=1, new=0),
        every["Start time"]: pods(a=20, b=60),
        chat["Start time"]: pods(a=20),
        every["Start time by phase"]: {'{phase="booting"}': 20, '{phase="loading"}': 20},
    }
    assert answers(series, expected, tmp_path)
