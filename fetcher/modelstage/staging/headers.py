"""Reads the index and the shards' headers, within the limits, and has the plan made from them."""

from collections.abc import Callable

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.contents import check_not_placeholder
from modelstage.model.headers import LENGTH_BYTES, header_length, parse_header
from modelstage.model.layout import Layout
from modelstage.model.listing import StoredObject
from modelstage.model.plan import Plan, main_shards, make_plan
from modelstage.model.tensor_index import Header, parse_index
from modelstage.stores.interface import Store
from modelstage.system.sizes import KIB
from modelstage.system.tasks import gather_or_cancel, in_thread

_FIRST_READ = 64 * KIB  # Most headers fit, which saves a round trip.
_HARMLESS_IN_A_LEFTOVER = (Reason.SHARD_CORRUPT, Reason.PLACEHOLDER_FILE, Reason.ACCESS_DENIED)


async def read_plan(
    store: Store, layout: Layout, on_disk: Callable[[str, StoredObject], bytes | None]
) -> tuple[Plan, dict[str, bytes]]:
    """The plan, and the index as it was read. `on_disk` gives what an earlier run staged of an object."""
    if layout.kind in ("adapter", "tokenizer"):
        return Plan(layout.kind, layout.files, {}, layout.skipped, []), {}
    headers: dict[str, Header | ModelstageError] = {}
    index: dict[str, bytes] = {}
    header_bytes = tensors = 0

    async def read_header(path: str, stored: StoredObject) -> None:
        nonlocal header_bytes, tensors
        try:
            if raw := on_disk(path, stored):
                await store.probe(stored)  # Permissions can change while the object does not.
            else:
                # Never the whole object, so that a store which ignores Range is always found out.
                first = min(_FIRST_READ, stored.size - 1) if stored.size > LENGTH_BYTES else stored.size
                raw = await store.read(stored, 0, first)
            length = header_length(raw, stored.size, path)
            header_bytes += length
            limits.check(header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in all shards")
            raw = raw[:length] + await store.read(stored, len(raw), length)
            headers[path] = header = Header.of(raw, parse_header(raw, stored.size, path))
            tensors += len(header.names)
            limits.check(tensors, limits.MAX_TENSORS, "tensors in all shards")
        except ModelstageError as error:
            if error.reason not in _HARMLESS_IN_A_LEFTOVER:
                raise
            headers[path] = error

    async def read_index(path: str | None) -> dict[str, str] | None:
        if path is None:
            return None
        stored = layout.files[path]
        limits.check(stored.size, limits.MAX_INDEX_BYTES, f"bytes in {path}")
        index[path] = on_disk(path, stored) or await store.read(stored)
        check_not_placeholder(index[path][:KIB], path)
        weight_map = await in_thread(lambda: parse_index(index[path], path))
        nested = main_shards(layout, weight_map).items()
        await gather_or_cancel(read_header(*item) for item in nested if item[0] not in layout.candidates)
        return weight_map

    reads = (read_header(*item) for item in layout.candidates.items())
    weight_map, *_ = await gather_or_cancel([read_index(layout.index), *reads])
    return await in_thread(lambda: make_plan(layout, weight_map, headers)), index
