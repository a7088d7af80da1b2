"""kubectl and helm, bound to one namespace."""

import contextlib
import json
import os
import re
import select
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"

# Read now, because tests move HOME and drop AWS variables, and a kubeconfig may need both.
USER_ENVIRONMENT = dict(os.environ)

Manifest = dict[str, Any]


class CommandError(Exception):
    pass


def run(*command: str | Path, stdin: str | None = None) -> str:
    result = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=180, env=USER_ENVIRONMENT
    )
    if result.returncode:
        raise CommandError(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def eventually(probe: Callable[[], Any], what: str, seconds: float = 60) -> Any:
    """Return the first true result of `probe`. It asks seldom, since each kubectl takes CPU from the pods."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}")
        time.sleep(1)
    return result


def merged(base: Manifest, changes: Manifest) -> Manifest:
    """Lay `changes` over `base`, as Helm does with values."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else value
    return result


def example(name: str) -> Manifest:
    return yaml.safe_load((DEPLOY / "examples" / name).read_text())


def render(
    values: Manifest, *flags: str | Path, namespace: str = "ml", release: str = "llm"
) -> list[Manifest]:
    command = ("helm", "template", release, CHART, "--namespace", namespace, *flags, "--values", "-")
    return [document for document in yaml.safe_load_all(run(*command, stdin=json.dumps(values))) if document]


def only(kind: str, manifests: list[Manifest]) -> Manifest:
    (found,) = (manifest for manifest in manifests if manifest["kind"] == kind)
    return found


@contextlib.contextmanager
def tunnel(*arguments: str) -> Iterator[str]:
    """Run `kubectl proxy` or `kubectl port-forward`, and yield its local URL."""
    with subprocess.Popen(
        ["kubectl", *arguments], stdout=subprocess.PIPE, text=True, env=USER_ENVIRONMENT
    ) as process:
        try:
            line = process.stdout.readline() if select.select([process.stdout], [], [], 30)[0] else ""
            address = re.search(r"127\.0\.0\.1:\d+", line)
            if not address:
                raise CommandError(f"kubectl {' '.join(arguments)} did not start: {line!r}")
            # port-forward prints a line for each connection, and would stop once the pipe was full.
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield f"http://{address[0]}"
        finally:
            process.terminate()


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def get(self, *arguments: str) -> Manifest:
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *manifests: Manifest) -> None:
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(manifests))

    def dry_run(self, *manifests: Manifest) -> None:
        # Pod Security only warns about a Deployment, and `helm --dry-run=server` passes misspelt fields.
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        self.kubectl("apply", *flags, "--filename=-", stdin=yaml.safe_dump_all(manifests))

    def secret(self, name: str, data: dict[str, str]) -> None:
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})

    def config_map(self, name: str, data: dict[str, str]) -> None:
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})

    def install(self, release: str, values: Manifest, *flags: str | Path, chart: Path = CHART) -> None:
        command = ("helm", "install", release, chart, "--namespace", self.name, *flags, "--values", "-")
        run(*command, stdin=json.dumps(values))

    def upgrade(self, release: str, changes: Manifest, *flags: str) -> None:
        command = ("helm", "upgrade", release, CHART, "--namespace", self.name, *flags, "--values", "-")
        run(*command, "--reset-then-reuse-values", stdin=json.dumps(changes))
