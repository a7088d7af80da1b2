"""A real Prometheus, set up from a PodMonitor and a PrometheusRule as its operator would."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from testbed.process import free_port
from tests.cluster.kube import Manifest, Namespace, eventually, tunnel


@dataclass(frozen=True)
class Prometheus:
    url: str

    def api(self, path: str, **parameters: str) -> Any:
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        return [
            (row["metric"], float(row["value"][1])) for row in self.api("query", query=expression)["result"]
        ]

    def is_up(self) -> bool:
        try:
            return bool(self.query("vector(1)"))
        except (urllib.error.URLError, ConnectionError):
            return False


def targets(monitor: Manifest, api_server: str) -> Iterator[Manifest]:
    """The ports that the PodMonitor selects now. Debian's Prometheus has no Kubernetes discovery."""
    namespace = Namespace(monitor["metadata"]["namespace"])
    selector = ",".join(f"{key}={value}" for key, value in monitor["spec"]["selector"]["matchLabels"].items())
    paths = {endpoint["port"]: endpoint["path"] for endpoint in monitor["spec"]["podMetricsEndpoints"]}
    for pod in namespace.get("pods", "--selector", selector)["items"]:
        name = pod["metadata"]["name"]
        for container in pod["spec"]["initContainers"] + pod["spec"]["containers"]:
            for port in (port for port in container.get("ports", []) if port["name"] in paths):
                instance = f"{name}:{port['containerPort']}"
                # Through the API server, because most clusters' pods cannot be reached from outside.
                proxy = f"/api/v1/namespaces/{namespace.name}/pods/{instance}/proxy"
                labels = {
                    "__metrics_path__": proxy + paths[port["name"]],
                    "namespace": namespace.name,
                    "pod": name,
                    "container": container["name"],
                    "endpoint": port["name"],
                    "instance": instance,
                }
                yield {"targets": [api_server.removeprefix("http://")], "labels": labels}


@contextlib.contextmanager
def prometheus_for(monitor: Manifest, rules: Manifest, folder: Path) -> Iterator[Prometheus]:
    address = f"127.0.0.1:{free_port()}"
    with tunnel("proxy", "--port=0") as api_server, (folder / "log").open("w") as log:
        config = {
            "global": {"scrape_interval": "3s", "evaluation_interval": "2s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "pods", "static_configs": list(targets(monitor, api_server))}],
        }
        (folder / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = [
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
            "--scrape.discovery-reload-interval=200ms",  # By default it would miss the start's first seconds.
        ]
        with subprocess.Popen(["prometheus", *flags], cwd=folder, stderr=log) as process:
            try:
                prometheus = Prometheus(f"http://{address}")
                eventually(prometheus.is_up, f"Prometheus, whose log is {log.name}")
                yield prometheus
            finally:
                process.terminate()
