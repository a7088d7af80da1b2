"""A running pod, seen as its operator and its clients see it."""

import json
import re
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from tests.cluster.kube import Manifest, Namespace, eventually, tunnel

START_SECONDS = 400

# The image has no ps. It prints the processes whose command line has its argument.
FIND_PROCESS = """
import pathlib, sys
for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
    try:
        words = path.read_text().split("\\0")
    except OSError:
        continue
    if "-c" not in words and sys.argv[1] in " ".join(words):
        print(path.parent.name)
"""


@dataclass(frozen=True)
class Pod:
    namespace: Namespace
    name: str

    @classmethod
    def labelled(cls, namespace: Namespace, selector: str) -> "Pod":
        (pod,) = eventually(lambda: namespace.get("pods", "--selector", selector)["items"], selector)
        return cls(namespace, pod["metadata"]["name"])

    @classmethod
    def of_release(cls, namespace: Namespace, release: str, name: str = "modelstage") -> "Pod":
        return cls.labelled(namespace, f"app.kubernetes.io/instance={release},app.kubernetes.io/name={name}")

    def read(self) -> Manifest:
        return self.namespace.get("pod", self.name)

    def containers(self) -> dict[str, Manifest]:
        status = self.read()["status"]
        listed = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return {container["name"]: container for container in listed}

    def is_ready(self) -> bool:
        conditions = self.read()["status"].get("conditions", [])
        return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

    def wait_until_ready(self, restarts: int = 0) -> None:
        def ready() -> bool:
            count = sum(container["restartCount"] for container in self.containers().values())
            assert count <= restarts, f"A container restarted.\n{self.report()}"
            return count == restarts and self.is_ready()

        try:
            eventually(ready, f"{self.name} to be Ready", START_SECONDS)
        except TimeoutError as error:
            raise AssertionError(f"{error}.\n{self.report()}") from None

    def wait_for_exit(self, container: str, seconds: float = 90) -> Manifest:
        def terminated() -> Manifest | None:
            status = self.containers().get(container, {})
            return status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated")

        try:
            return eventually(terminated, f"{container} to exit", seconds)
        except TimeoutError as error:
            raise AssertionError(f"{error}.\n{self.report()}") from None

    def describe(self) -> str:
        return self.namespace.kubectl("describe", "pod", self.name)

    def logs(self, container: str, *flags: str) -> str:
        return self.namespace.kubectl("logs", self.name, "--container", container, *flags)

    def report(self) -> str:
        parts = [self.describe()]
        for name, status in self.containers().items():
            if status.get("containerID"):
                previous = status["restartCount"] and "waiting" not in status["state"]
                parts.append(self.logs(name, "--tail=120", f"--previous={str(bool(previous)).lower()}"))
        return "\n".join(parts)

    def exec(self, container: str, *command: str) -> str:
        return self.namespace.kubectl("exec", self.name, "--container", container, "--", *command)

    def kill(self, container: str, command_line: str) -> None:
        """Send SIGKILL to the one process in `container` whose command line has this text."""
        (pid,) = self.exec(container, "python3", "-c", FIND_PROCESS, command_line).split()
        self.exec(container, "sh", "-c", f"kill -KILL {pid}")

    def open_to_others(self, *folders: str) -> list[str]:
        """What a user outside the pod's group has any right to, below these folders."""
        return self.exec(
            "fetcher", "find", *folders, "-mindepth", "1", "!", "-type", "l", "-perm", "/007"
        ).split()

    def request(self, port: int, path: str, body: Any = None, token: str | None = None) -> str:
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        data = None if body is None else json.dumps(body).encode()
        with tunnel("--namespace", self.namespace.name, "port-forward", self.name, f":{port}") as url:
            request = urllib.request.Request(url + path, data, headers)
            try:
                with urllib.request.urlopen(request, timeout=120) as response:
                    return response.read().decode()
            except urllib.error.HTTPError as error:
                error.add_note(self.report())
                raise

    def status(self) -> Manifest:
        return json.loads(self.request(9400, "/status"))

    def total(self, series: str) -> float:
        """The sum of the samples on port 9400 whose name and labels begin with this pattern."""
        values = re.findall(rf"^{series}.* (\S+)$", self.request(9400, "/metrics"), re.MULTILINE)
        assert values, f"There is no {series}"
        return sum(map(float, values))

    def bytes_from(self, origin: str) -> float:
        return self.total(f'modelstage_load_origin_bytes_total{{.*origin="{origin}"')

    def capital_of_france(self, model: str, port: int = 8000, token: str | None = None) -> str:
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"model": model, "messages": [question], "temperature": 0, "max_tokens": 12}
        answer = json.loads(self.request(port, "/v1/chat/completions", body, token))
        return answer["choices"][0]["message"]["content"]
