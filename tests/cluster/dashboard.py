"""The dashboard's queries, as Grafana would send them."""

import json

from tests.cluster.kube import CHART

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())


def expand(query: str, namespace: str) -> str:
    return query.replace("$namespace", namespace).replace("$pod", ".+").replace("$__rate_interval", "1m")


def panel_queries(namespace: str) -> dict[str, str]:
    queries = {}
    for panel in DASHBOARD["panels"]:
        (target,) = panel["targets"]
        queries[panel["title"]] = expand(target["expr"], namespace)
    return queries
