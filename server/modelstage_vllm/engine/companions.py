"""Companions are what an engine loads besides its model: adapters, a draft model and a tokenizer."""

import contextlib
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from modelstage.model.layout import Role
from modelstage.system.tasks import gather_or_cancel
from modelstage_vllm.engine.flags import Flags

Prepare = Callable[[str, Role], Awaitable[str]]
"""From a name and the kind that it must be, to what vLLM should be given."""

# The engine arguments that name one, and those that are mappings with a name under this key or under each.
_PLAIN: dict[str, Role] = {"tokenizer": "tokenizer", "spec_model": "model"}
_MAPPINGS: dict[str, tuple[Role, str | None]] = {
    "speculative_config": ("model", "model"),
    "default_mm_loras": ("adapter", None),
    "lora_modules": ("adapter", None),
}


async def stage_companions(arguments: Mapping[str, Any], prepare: Prepare) -> dict[str, Any]:
    """A copy of the engine's arguments, with paths in place of the names."""
    result = dict(arguments)
    places = [(result, name, kind) for name, kind in _PLAIN.items()]
    for name, (kind, key) in _MAPPINGS.items():
        if result.get(name):
            result[name] = dict(result[name])
            places += [(result[name], each, kind) for each in ([key] if key else result[name])]

    async def replace(holder: dict[str, Any], key: str, kind: Role) -> None:
        if isinstance(holder.get(key), str | os.PathLike):
            holder[key] = await prepare(os.fspath(holder[key]), kind)

    await gather_or_cancel(replace(*place) for place in places)
    return result


async def stage_companions_in_flags(flags: Flags, prepare: Prepare) -> None:
    """The same on a command line, which changes only where a name does."""
    items = list(flags.values("lora-modules") or ())
    adapters = list(map(_adapter, items))
    given: dict[str, Any] = {name: flags.value(_flag(name)) for name in _PLAIN}
    given |= {name: flags.members(_flag(name)) for name in _MAPPINGS if name != "lora_modules"}
    given["lora_modules"] = {number: adapter.get("path") for number, adapter in enumerate(adapters)}
    for name, staged in (await stage_companions(given, prepare)).items():
        if staged == given[name]:
            continue
        if name in _PLAIN:
            flags.replace(_flag(name), [staged])
            continue
        moved = [key for key in staged if staged[key] != given[name][key]]
        if name == "lora_modules":
            for number in moved:
                items[number] = json.dumps(adapters[number] | {"path": staged[number]})
            flags.replace("lora-modules", items)
        else:
            for key in moved:
                flags.replace_member(_flag(name), key, staged[key])


def adapters_in_flags(flags: Flags) -> list[tuple[Any, Any]]:
    """Each name with its path. Both are as the user wrote them, and so may be anything."""
    modules = map(_adapter, flags.values("lora-modules") or [])
    return [
        *((each.get("name"), each.get("path")) for each in modules),
        *flags.members("default-mm-loras").items(),
    ]


def _flag(name: str) -> str:
    return name.replace("_", "-")


def _adapter(item: str) -> dict[str, Any]:
    """From NAME=PATH or JSON. vLLM reports anything else."""
    if item.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            return dict(json.loads(item))
    name, equals, path = item.partition("=")
    return {"name": name, "path": path} if equals else {}
