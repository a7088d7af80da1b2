"""Explains a refusal by a further look at the store. The planner sees only relative paths and bytes."""

import asyncio
import contextlib
import difflib
import os
import re
from collections.abc import AsyncIterator, Callable

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.layout import UNPACK, is_archive, other_format
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import MANIFEST_NAME
from modelstage.model.plan import LEFTOVER, Plan
from modelstage.model.skip_rules import Selection, marks_a_model, tool_folder
from modelstage.model.unfinished import unfinished_download, unfinished_files
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.system.sizes import KIB
from modelstage.system.tasks import gather_or_cancel

_UNREADABLE = (Reason.JSON_INVALID, Reason.TEXT_UNREADABLE, Reason.SHARD_CORRUPT)
_ABSENT = (Reason.SHARD_MISSING, Reason.FILE_MISSING)
_COMPRESSION = re.compile(r"gzip|deflate|compress|zstd|\bbr\b", re.IGNORECASE)
_NEVER_TEXT = (".safetensors", ".gz", ".zst", ".br")
_MOST_PROBES = 32
_DECODE = "Upload it uncompressed and without that header, since files are staged as they are stored."
_SEARCH_FOLDERS = 40  # How far to look for a suggestion; the answer is "no" either way.
_SEARCH_SECONDS = 2.5
_NO_FILE = ("/", ".rclonelink", ".symlink", ".lnk")


@contextlib.asynccontextmanager
async def explained(
    store: Store, folder: Location, listing: Listing, selection: Selection
) -> AsyncIterator[None]:
    try:
        yield
    except ModelstageError as error:
        if "uri" in error.facts:
            raise
        cause = await _cause(store, listing, selection, error)
        where = store.describe(folder.prefix.removesuffix("/"))
        raise cause.replace(f"In {where}: {cause.problem}", uri=str(folder)) from None


async def encoding_warnings(
    store: Store, listing: Listing, plan: Plan, read: Callable[[str, int], bytes]
) -> list[str]:
    """For the files that were let through. Asking costs a request, so it is done only for binary ones."""
    suspects = [path for path, why in plan.skipped.items() if why == LEFTOVER]
    for path in plan.files:
        if len(suspects) < _MOST_PROBES and not path.endswith(_NEVER_TEXT) and _is_binary(read(path, KIB)):
            suspects.append(path)
    encodings = await gather_or_cancel(_encoding(store, listing.objects[p]) for p in suspects[:_MOST_PROBES])
    return [
        f"{_stored_with(path, encoding)} {_DECODE}"
        for path, encoding in zip(suspects, encodings, strict=False)
        if _COMPRESSION.search(encoding)
    ]


async def _cause(
    store: Store, listing: Listing, selection: Selection, error: ModelstageError
) -> ModelstageError:
    if error.reason not in (*_UNREADABLE, *_ABSENT):
        return error
    path, unfinished = error.facts.get("path", ""), unfinished_files(listing, selection)
    if not path and error.reason is Reason.SHARD_MISSING:  # No shard at all.
        path = next((name for name in unfinished if name.endswith(".safetensors")), "")
    if path in unfinished:
        return unfinished_download(path, unfinished[path])
    if error.reason is Reason.SHARD_CORRUPT and MANIFEST_NAME in listing.objects:
        return error.replace(remedy="This is a staged directory, with only headers. Name its source.")
    if error.reason in _ABSENT or path not in listing.objects:
        return error
    encoding = await _encoding(store, listing.objects[path])
    if _COMPRESSION.search(encoding):
        return error.replace(_stored_with(path, encoding), _DECODE)
    return error.replace(f"{error.problem} {_stored_with(path, encoding)}") if encoding else error


async def _encoding(store: Store, stored: StoredObject) -> str:
    with contextlib.suppress(ModelstageError):  # It would hide the failure that is being explained.
        return (await store.probe(stored, once=True)).encoding
    return ""


def _is_binary(start: bytes) -> bool:
    """Compressed bytes are no UTF-8. The last character may merely be cut."""
    return "\N{REPLACEMENT CHARACTER}" in start.decode(errors="replace")[:-1]


def _stored_with(path: str, encoding: str) -> str:
    return f"{path} is stored with Content-Encoding: {encoding}."


async def no_model(store: Store, source: Location) -> ModelstageError:
    """The failure for a folder without a model: what is there instead, and where there is one nearby."""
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
                for folders in await gather_or_cancel(map(look, batch)):
                    queue += folders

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
