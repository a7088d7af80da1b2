"""The failure for a folder without a model: what is there instead, and the places nearby that have one."""

import asyncio
import contextlib
import difflib
import os
import re

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.formats import other_format
from modelstage.model.litter import UNPACK, is_archive, tool_folder
from modelstage.model.skip_rules import marks_a_model
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.system.tasks import gather_or_cancel

_SEARCH_FOLDERS = 40  # How far to look for a suggestion; the answer is "no" either way.
_SEARCH_SECONDS = 2.5
_NO_FILE = ("/", ".rclonelink", ".symlink", ".lnk")


async def no_model(store: Store, source: Location) -> ModelstageError:
    found: list[str] = []
    held: dict[str, list[str]] = {}
    name = source.prefix.removesuffix("/")

    async def look(prefix: str) -> list[str]:
        try:
            held[prefix] = keys = await store.peek(prefix)
        except ModelstageError:
            return []  # The policy may allow no more than the model's own folder.
        if prefix != source.prefix and any(map(marks_a_model, keys)):
            found.append(prefix)
            return []
        return [key for key in keys if key.endswith("/") and not tool_folder(key.removeprefix(prefix))]

    def likeness(prefix: str) -> float:
        return (
            -2.0 if prefix.startswith(source.prefix) else -difflib.SequenceMatcher(None, prefix, name).ratio()
        )

    seen: set[str] = set()
    cache = re.sub(r"(?<![^/])snapshots/([^/]+/)?$", "", source.prefix)
    queue = [source.prefix, name[: name.rfind("/") + 1]]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SEARCH_SECONDS):
            if cache != source.prefix:
                await look(cache)
            while batch := sorted(set(queue) - seen, key=likeness)[: min(10, _SEARCH_FOLDERS - len(seen))]:
                seen.update(batch)
                queue += [
                    folder for folders in await gather_or_cancel(map(look, batch)) for folder in folders
                ]

    is_file = any(name in keys for keys in held.values())
    entries = sorted(key.removeprefix(source.prefix) for key in held.get(source.prefix, []))
    problem = (
        f"{source} is a file, not a folder." if is_file else f"There is no model in {store.describe(name)}."
    )
    is_cache = f"{cache}blobs/" in held.get(cache, []) and (
        "models--" in cache or f"{cache}refs/" in held[cache]
    )
    nothing_named = all(entry.endswith(_NO_FILE) for entry in entries)
    if is_cache and nothing_named and not any(prefix.startswith(cache) for prefix in found):
        problem += " It is a Hugging Face cache that was copied without its links, so no file has its name."
        remedy = "Copy the snapshot again with a tool that follows links, such as `cp -rL` or `aws s3 sync`."
        return ModelstageError(Reason.MODEL_NOT_FOUND, problem, remedy, uri=str(source))
    archives = list(filter(is_archive, [name] if is_file else entries))
    if entries:
        problem += f" It holds {abbreviate(archives or entries)}."
    remedy = UNPACK if archives else "Name the folder that holds config.json and the safetensors files."
    below = [
        key.removeprefix(source.prefix) for at in held if at.startswith(source.prefix) for key in held[at]
    ]
    has_model_below = any(prefix.startswith(source.prefix) for prefix in found)
    if other := None if has_model_below else other_format([name] if is_file else below):
        problem, remedy = f"{problem} The only weights are {other[0]}.", other[1]
    if source.path and not os.path.exists(source.path):
        problem, remedy = f"{source.path} does not exist.", "Check the path, and mount it in every container."
    if nearby := [str(source.at(prefix)) for prefix in sorted(found, key=likeness)]:
        remedy = f"{remedy + ' ' if archives or other else ''}Did you mean {abbreviate(nearby)}?"
    return ModelstageError(Reason.MODEL_NOT_FOUND, problem, remedy, uri=str(source))
