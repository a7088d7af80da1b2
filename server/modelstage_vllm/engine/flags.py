"""vLLM's flags and --config file, read without the ten seconds that importing its parser takes."""

import contextlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage_vllm.engine.setup import expected_local_ranks

# The spellings that vLLM accepts for the flags that we read. tests/contract compares them with vLLM's.
# What follows the bar may be cut short or left out. With less, the flag is another one, or is ambiguous.
# Short forms come after commas.
_SPELLINGS = """
    api-k|ey  api-s|erver-count,-asc,-as  com|pilation-config,-cc,-c  cpu-d|istributed-timeout-seconds
    data-parallel-a|ddress,-dpa  data-parallel-b|ackend,-dpb  data-parallel-e|xternal-lb,-dpe
    data-parallel-h|ybrid-lb,-dph  data-parallel-m|ulti-port-external-lb,-dpm  data-parallel-ra|nk,-dpn
    data-parallel-size|,-dp  data-parallel-size-|local,-dpl  data-parallel-st|art-rank,-dpr
    default-m|m-loras  disable-fau|lt-tolerance  disable-lor|a  distributed-e|xecutor-backend
    distributed-t|imeout-seconds  ec-t|ransfer-config  enable-fa|ult-tolerance  enable-lor|a
    grpc|  grpc-|port  hea|dless  hel|p,-h  hf-c|onfig-path  hf-t|oken  ho|st
    kv-offloading-s|ize  kv-t|ransfer-config  loa|d-format  lora-m|odules
    master-a|ddr  max-lora-r|ank  mm-t|ensor-ipc  model-l|oader-extra-config
    nn|odes,-n  no-enable-fa|ult-tolerance  no-enable-lor|a  no-n|uma-bind  nod|e-rank,-r
    numa-bind|  numa-bind-c|pus  numa-bind-n|odes  ot|lp-traces-endpoint
    pi|peline-parallel-size,-pp  por|t  ser|ved-model-name  sh|utdown-timeout
    spec-me|thod  spec-mo|del  specu|lative-config,-sc,-s  ssl-cer|tfile  ssl-k|eyfile
    te|nsor-parallel-size,-tp,-t  tokenizer|  ud|s  worker-e|xtension-cls
"""

NAMES = {
    spelling: (needed + optional).replace("disable-", "no-enable-")
    for needed, optional, *short in (entry.replace("|", ",").split(",") for entry in _SPELLINGS.split())
    for spelling in (*short, *(f"--{needed}{optional[:end]}" for end in range(len(optional) + 1)))
}
"""From each spelling, with dashes for underscores, to the flag's full name."""

NO_NEGATION = "no-.*|aggregate-engine-.*|.*-multi-port-external-lb|disable-log-stats|grpc|headless|hf-token"
"""The switches that have no --no- form."""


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
            from_file, self._switches = _read_config(given[0].values[0])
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
        base, power = 1000 if size[2].islower() else 1024, "kmgt".index(size[2].lower()) + 1
        return int(float(size[1]) * base**power)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def local_stages(flags: Flags) -> range | None:
    """The pipeline stages with a rank here. None where Ray or a launcher places them, or vLLM refuses."""
    backends = {flags.value("distributed-executor-backend"), flags.value("data-parallel-backend")}
    if backends - {None, "mp", "uni"}:
        return None
    size, replicas = flags.count("pipeline-parallel-size"), flags.count("data-parallel-size")
    nodes, node = flags.count("nnodes"), flags.count("node-rank", 0)
    if min(size, replicas, nodes) < 1 or not 0 <= node < nodes:
        return None
    local_replicas = flags.count("data-parallel-size-local", max(1, replicas // nodes))
    if not 1 <= local_replicas <= replicas:
        return None  # With 0, this node has only the API server.
    # A replica's ranks are numbered stage by stage, and each of its nodes takes an equal run of them.
    spanned = max(1, nodes // (replicas // local_replicas))
    place = node % spanned
    return range(place * size // spanned, math.ceil((place + 1) * size / spanned))


def _read_config(path: str) -> tuple[list[str], dict[str, bool]]:
    """What vLLM puts before the command line, and the file's switches."""
    result, config = [], _read_yaml(path)
    for key, value in config.items():
        if key == "config":
            raise _unreadable(path, "vLLM would ignore the file that it names", "Merge the two.")
        if key in ("api-key", "api_key") and value == []:
            raise _unreadable(path, "its list of API keys is empty", "Give a key, or leave the list out.")
        if isinstance(value, bool) and "." in str(key):
            raise _unreadable(path, f"vLLM would not pass on the value of {key}", "Put it in quotes.")
        try:
            if value is not False and value != []:
                result += ["--" + key, *_config_values(value)]
        except (TypeError, ValueError, RecursionError):
            cause = f"YAML takes something in {key} for a date or another type that vLLM cannot pass on"
            raise _unreadable(path, cause, "Put it in quotes.") from None
    return result, {str(key).replace("_", "-"): on for key, on in config.items() if isinstance(on, bool)}


def _config_values(value: object) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    if isinstance(value, dict):
        return [json.dumps(value)]
    return [] if value is True else [str(value)]


def _read_yaml(path: str) -> dict[Any, Any]:
    import yaml  # vLLM depends on it.

    if not path.endswith((".yaml", ".yml")):
        raise _unreadable(path, "vLLM needs a name that ends in .yaml or .yml")
    try:
        config = yaml.safe_load(Path(path).read_text())
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
    except Exception as error:  # A bad date or tag raises whatever its constructor does.
        # A parser's message quotes the file, which may hold an API key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise _unreadable(path, f"it is not valid YAML{where}") from None
    if not isinstance(config, dict):
        raise _unreadable(path, "it is not a YAML mapping")
    return config


def _unreadable(path: str, cause: str | None, remedy: str = "Correct --config.") -> ModelstageError:
    return ModelstageError(Reason.BAD_SETTING, f"Cannot read {path}: {cause}.", remedy)
