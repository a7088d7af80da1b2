"""What modelstage makes of a rendered container's arguments and variables."""

import re
from typing import Any

import pytest

from modelstage.cli import commands
from modelstage.options import OPTION_NAMES, Options
from tests.cluster.kube import Manifest

COMMANDS = {"fetcher": "fetch", "server": "serve", "prefetch": "prefetch"}


def expand(text: str, variables: dict[str, str]) -> str:
    """As the kubelet does it: $$ is one $, and a variable that is not defined stays as it is written."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def variables_of(container: Manifest) -> dict[str, str]:
    variables: dict[str, str] = {}
    for each in container["env"]:
        variables[each["name"]] = expand(each.get("value", ""), variables)
    return variables


def parameters_of(container: Manifest) -> dict[str, Any]:
    command = commands.commands[COMMANDS[container["name"]]]
    arguments = [expand(each, variables_of(container)) for each in container["args"]]
    return command.make_context(command.name, arguments).params


def options_of(container: Manifest) -> Options:
    given = parameters_of(container)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables_of(container).items():
            patch.setenv(name, value)
        return Options.read({name: given[name] for name in OPTION_NAMES & given.keys()})
