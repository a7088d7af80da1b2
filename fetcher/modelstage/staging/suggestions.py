"""The failure for a folder without a model, with the places nearby that have one."""

import asyncio
import contextlib
import difflib
import os

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.skip_rules import marks_a_model
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.system.tasks import gather_or_cancel

_SEARCH_FOLDERS = 40  # How far to look for a suggestion; the answer is "no" either way.
_SEARCH_SECONDS = 2.5


async def no_model(store: Store, source: Location) -> ModelstageError:
    found: list[str] = []
    is_file = False
    name = source.prefix.removesuffix("/")

    async def look(prefix: str) -> list[str]:
        nonlocal is_file
        try:
            keys = await store.peek(prefix)
        except ModelstageError:
            return []  # The policy may allow no more than the model's own folder.
        is_file = is_file or name in keys
        if prefix != source.prefix and any(map(marks_a_model, keys)):
            found.append(prefix)
            return []
        return [key for key in keys if key.endswith("/")]

    def likeness(prefix: str) -> float:
        return (
            -2.0 if prefix.startswith(source.prefix) else -difflib.SequenceMatcher(None, prefix, name).ratio()
        )

    seen: set[str] = set()
    queue = [source.prefix, name[: name.rfind("/") + 1]]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SEARCH_SECONDS):
            while batch := sorted(set(queue) - seen, key=likeness)[: min(10, _SEARCH_FOLDERS - len(seen))]:
                seen.update(batch)
                queue += [
                    folder for folders in await gather_or_cancel(map(look, batch)) for folder in folders
                ]

    problem = (
        f"{source} is a file, not a folder." if is_file else f"There is no model in {store.describe(name)}."
    )
    remedy = "Name the folder that holds config.json and the safetensors files."
    if source.path and not os.path.exists(source.path):
        problem, remedy = f"{source.path} does not exist.", "Check the path, and mount it in every container."
    if nearby := [str(source.at(prefix)) for prefix in sorted(found, key=likeness)]:
        remedy = f"Did you mean {abbreviate(nearby)}?"
    return ModelstageError(Reason.MODEL_NOT_FOUND, problem, remedy, uri=str(source))
