"""The planner sees only relative paths and bytes. This adds where a bad file is, and how it got that way."""

import contextlib
import re
from collections.abc import AsyncIterator, Callable

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import MANIFEST_NAME
from modelstage.model.plan import LEFTOVER, Plan
from modelstage.model.skip_rules import Selection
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
