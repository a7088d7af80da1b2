"""vLLM's flags, read as far as we need them, without the ten seconds that importing its parser takes."""

import contextlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.engine.names import EXTRA_CONFIG_FLAG
from modelstage_vllm.engine.setup import expected_local_ranks

_SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-n": "nnodes",
    "-r": "node-rank",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
}
_FLAG = re.compile(r"--?[A-Za-z]")


class Flags:
    """What is not replaced reaches vLLM exactly as it was typed."""

    def __init__(self, arguments: list[str]) -> None:
        self._groups: list[list[str]] = []
        for argument in arguments:
            if _FLAG.match(argument) or not self._groups:
                self._groups.append([])
            self._groups[-1].append(argument)
        self._config: dict[str, list[str]] = {}
        if path := self.value("config"):
            self._config = _read_config(Path(path))

    @property
    def arguments(self) -> list[str]:
        return list(itertools.chain(*self._groups))

    def settings(self) -> dict[str, list[str]]:
        """The values by flag. The last wins, and the command line wins over --config, as in vLLM."""
        return self._config | dict(map(_parse, self._groups))

    def values(self, name: str) -> list[str] | None:
        return self.settings().get(name)

    def value(self, name: str) -> str | None:
        return next(iter(self.values(name) or ()), None)

    def has(self, name: str) -> bool:
        """Whether the flag is set, whole or by one of its keys, and not to false in --config."""
        found = (values for flag, values in self.settings().items() if flag.partition(".")[0] == name)
        return any(values != ["False"] for values in found)

    def count(self, name: str, default: int = 1) -> int:
        """vLLM reports a value that is no number."""
        text = self.value(name) or ""
        return int(text) if text.isdecimal() else default

    @property
    def headless(self) -> bool:
        return self.has("headless")

    @property
    def one_of_several_nodes(self) -> bool:
        return self.count("nnodes") > 1 or self.headless

    @property
    def local_ranks(self) -> int:
        return expected_local_ranks(lambda name: self.count(name.replace("_", "-"), 0))

    def members(self, name: str) -> dict[str, Any]:
        """The keys of a JSON flag. As in vLLM, any that are written --name.key VALUE replace the whole."""
        if dotted := self._dotted(name):
            return {
                key: {"true": True, "false": False}.get(text.lower(), text) for key, text in dotted.items()
            }
        if (text := self.value(name) or "None") in ("None", "null"):
            return {}
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(text), dict):
                return value
        raise ModelstageError(Reason.BAD_SETTING, f"--{name} is not a JSON object.", "Correct its value.")

    def replace(self, name: str, values: list[str]) -> None:
        self._groups = [[f"--{name}", *values], *(g for g in self._groups if _parse(g)[0] != name)]

    def replace_member(self, name: str, key: str, value: Any) -> None:
        if self._dotted(name):
            self.replace(f"{name}.{key}", [value if isinstance(value, str) else json.dumps(value)])
        else:
            self.replace(name, [json.dumps(self.members(name) | {key: value})])

    def _dotted(self, name: str) -> dict[str, str]:
        found = ((flag.partition("."), values) for flag, values in self.settings().items())
        return {key: values[0] for (head, _, key), values in found if head == name and key and values}


def _parse(group: list[str]) -> tuple[str, list[str]]:
    flag, equals, value = group[0].partition("=")
    head, dot, keys = flag.partition(".")
    name = _SHORT.get(head) or head.lstrip("-").replace("_", "-")
    if name.startswith(
        "model-l"
    ):  # vLLM takes abbreviations, and this is the one flag that we always add to.
        name = EXTRA_CONFIG_FLAG
    return name + dot + keys, [value, *group[1:]] if equals else group[1:]


def _read_config(path: Path) -> dict[str, list[str]]:
    import yaml  # vLLM depends on it.

    try:
        items = (yaml.safe_load(path.read_text()) or {}).items()
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        # A parser's message quotes the file, which may hold an API key.
        cause = error.strerror if isinstance(error, OSError) else "it is not a YAML mapping"
        if mark := getattr(error, "problem_mark", None):
            cause = f"it is not valid YAML at line {mark.line + 1}"
        raise ModelstageError(
            Reason.BAD_SETTING, f"Cannot read {path}: {cause}.", "Correct --config."
        ) from None
    return {
        str(key).replace("_", "-"): [
            json.dumps(item) if isinstance(item, dict) else str(item)
            for item in (value if isinstance(value, list) else [value])
        ]
        for key, value in items
    }
