"""vLLM's flags, read as far as we need them, without the ten seconds that importing its parser takes."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.engine.config_file import read_config
from modelstage_vllm.engine.flag_names import NAMES, NO_NEGATION
from modelstage_vllm.engine.setup import expected_local_ranks

# A negative number is a value, and so is text with a space in it.
_FLAG = re.compile(r"--?[A-Za-z][^ =]*(=|$)")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE)
_UNSET = ("", "None")


@dataclass(frozen=True)
class _Flag:
    """One flag with its values. In `-sc.model X`, the spelling is -sc and the keys are "model"."""

    typed: list[str]
    spelling: str
    keys: str
    values: list[str]

    @classmethod
    def parse(cls, typed: list[str]) -> "_Flag":
        flag, equals, value = typed[0].partition("=")
        if joined := re.fullmatch(r"(-[nr])(\d+)", flag):
            flag, equals, value = joined[1], "=", joined[2]
        spelling, _, keys = flag.partition(".")
        return cls(typed, spelling.replace("_", "-"), keys, [value, *typed[1:]] if equals else typed[1:])

    @property
    def name(self) -> str:
        return NAMES.get(self.spelling) or self.spelling.lstrip("-")

    def spelt(self, spelling: str) -> "_Flag":
        return self.parse([spelling + self.typed[0][len(self.spelling) :], *self.typed[1:]])


class Flags:
    """What is not replaced reaches vLLM as it was typed, unless vLLM would ignore that spelling."""

    def __init__(self, arguments: list[str]) -> None:
        self._typed = _split(arguments)
        self._config: list[_Flag] = []
        self._switches: dict[str, bool] = {}
        if given := [flag for flag in self._typed if flag.spelling == "--config"]:
            if len(given) > 1 or given[0].keys or not given[0].values:
                raise ModelstageError(Reason.BAD_SETTING, "--config takes one file.", "Give exactly one.")
            # vLLM accepts --config=FILE too, and then does not read the file.
            self._typed[self._typed.index(given[0])] = _Flag.parse(["--config", *given[0].values])
            from_file, self._switches = read_config(given[0].values[0])
            self._config = _split(from_file)

    @property
    def arguments(self) -> list[str]:
        """With the switches that --config turns off, which vLLM would drop."""
        off = [name for name, on in self.switches_in_file().items() if not on]
        negated = [f"--no-{name}" for name in off if not re.fullmatch(NO_NEGATION, name)]
        return negated + [argument for flag in self._typed for argument in flag.typed]

    def settings(self) -> dict[str, list[str]]:
        """The values by flag. The last wins, and the command line wins over --config, as in vLLM."""
        result: dict[str, list[str]] = {}
        for flag in self._config + self._typed:
            result.pop(flag.name.removeprefix("no-"), None)
            result.pop(f"no-{flag.name}", None)
            result[f"{flag.name}.{flag.keys}" if flag.keys else flag.name] = flag.values
        return result

    def switches_in_file(self) -> dict[str, bool]:
        """Those of --config that are not typed too."""
        typed = {flag.name for flag in self._typed}
        return {name: on for name, on in self._switches.items() if name not in typed}

    def values(self, name: str) -> list[str] | None:
        return self.settings().get(name)

    def value(self, name: str) -> str | None:
        return next((text for text in (self.values(name) or [])[:1] if text not in _UNSET), None)

    def has(self, name: str) -> bool:
        """Whether the flag is set, whole or by one of its keys."""
        return self.values(name) == [] or bool(self.value(name) or self._dotted(name))

    def count(self, name: str, default: int = 1) -> int:
        try:
            return int(self.value(name) or default)
        except ValueError:
            return default  # vLLM reports it.

    @property
    def headless(self) -> bool:
        return self.has("headless") or self.count("api-server-count") < 1

    @property
    def one_of_several_nodes(self) -> bool:
        return self.count("nnodes") > 1 or self.headless

    @property
    def local_ranks(self) -> int:
        return expected_local_ranks(lambda name: self.count(name.replace("_", "-"), 0))

    @property
    def port(self) -> int:
        return self.count("port", 8000)

    def members(self, name: str) -> dict[str, Any]:
        """The keys of a JSON flag. As in vLLM, any that are written --name.key VALUE replace the whole."""
        if dotted := self._dotted(name):
            return {flag.keys: _member(flag.values[0]) for flag in dotted}
        if (text := self.value(name) or "null") == "null":
            return {}
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), dict):
                return value
        raise ModelstageError(Reason.BAD_SETTING, f"--{name} is not a JSON object.", "Correct its value.")

    def replace(self, name: str, values: list[str]) -> None:
        self._put(name, [_Flag.parse([f"--{name}", *values])])

    def replace_member(self, name: str, key: str, value: Any) -> None:
        if not (dotted := self._dotted(name)):
            self.replace(name, [json.dumps(self.members(name) | {key: value})])
            return
        # All the keys need one spelling, and those in the file keep theirs.
        in_file = any(flag.name == name and flag.keys for flag in self._config)
        spelling = dotted[0].spelling if in_file else f"--{name}"
        new = _Flag.parse([f"{spelling}.{key}", value if isinstance(value, str) else json.dumps(value)])
        kept = [flag.spelt(spelling) for flag in self._typed if flag in dotted and flag.keys != key]
        self._put(name, [new, *kept])

    def _put(self, name: str, flags: list[_Flag]) -> None:
        self._typed = flags + [flag for flag in self._typed if flag.name != name]

    def _dotted(self, name: str) -> list[_Flag]:
        """vLLM joins the keys of each spelling, and the spelling that began last wins."""
        by_spelling: dict[str, list[_Flag]] = {}
        for flag in self._config + self._typed:
            if flag.name == name and flag.keys and flag.values:
                by_spelling.setdefault(flag.spelling, []).append(flag)
        return next(reversed(by_spelling.values()), [])


def _split(arguments: list[str]) -> list[_Flag]:
    groups: list[list[str]] = []
    for argument in arguments:
        if _FLAG.match(argument) or not groups:
            groups.append([])
        groups[-1].append(argument)
    return list(map(_Flag.parse, groups))


def _member(text: str) -> Any:
    """JSON, a size or else text. In a size, a small letter counts in 1000s and a capital in 1024s."""
    if size := _SIZE.fullmatch(text):
        return int(
            float(size[1]) * (1000 if size[2].islower() else 1024) ** ("kmgt".index(size[2].lower()) + 1)
        )
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
