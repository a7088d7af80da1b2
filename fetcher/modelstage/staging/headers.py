"""Reads the index and the shards' headers, within the limits, and has the plan made from them."""

import asyncio
import io
from collections.abc import Mapping

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits, memory
from modelstage.model.contents import check_not_placeholder
from modelstage.model.headers import LENGTH_BYTES, header_length, parse_header
from modelstage.model.layout import Layout
from modelstage.model.listing import StoredObject
from modelstage.model.plan import Plan, main_shards, make_plan
from modelstage.model.small_files import budget_for
from modelstage.model.tensor_index import Header, parse_index
from modelstage.staging.reuse import OnDisk
from modelstage.staging.verifier import FileVerifier
from modelstage.stores.interface import Store
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import gather_or_cancel, in_thread

_FIRST_READ = 64 * KIB  # Most headers fit, which saves a round trip.
# A larger one is parsed before any header is in memory, and read again to stage it.
_LARGEST_KEPT_INDEX = 32 * MIB
_HARMLESS_IN_A_LEFTOVER = (Reason.SHARD_CORRUPT, Reason.PLACEHOLDER_FILE, Reason.ACCESS_DENIED)


async def read_plan(
    store: Store, layout: Layout, on_disk: OnDisk, verifier: FileVerifier
) -> tuple[Plan, dict[str, bytes]]:
    """The plan, and the index as it was read, unless it is too large to keep."""
    reader = _Reader(store, layout, on_disk, verifier)
    if layout.kind in ("adapter", "tokenizer"):
        return Plan(layout.kind, layout.files, {}, layout.skipped, []), {}
    if layout.index and layout.files[layout.index].size > _LARGEST_KEPT_INDEX:
        await reader.read_index()
        await reader.read_headers(layout.candidates)
    else:
        await gather_or_cancel([reader.read_index(), reader.read_headers(layout.candidates)])
    plan = await in_thread(lambda: make_plan(layout, reader.weight_map, reader.headers))
    for path, shard in plan.shards.items():
        reader.budget.keep(memory.skips_cost(shard.skip), f"the tensors in {path} that the index overrules")
    return plan, reader.index


class _Reader:
    """Charges everything to the budget before it is read or parsed. It parses one thing at a time."""

    def __init__(self, store: Store, layout: Layout, on_disk: OnDisk, verifier: FileVerifier) -> None:
        self.budget = budget_for(layout.files, layout.candidates, layout.skipped)
        self.headers: dict[str, Header | ModelstageError] = {}
        self.index: dict[str, bytes] = {}
        self.weight_map: dict[str, str] | None = None
        self._turn = asyncio.Lock()
        self._store = store
        self._layout = layout
        self._on_disk = on_disk
        self._verifier = verifier
        self._charged: dict[str, int] = {}
        self._header_bytes = self._tensors = 0
        self._index_names = self._header_names = 0

    async def read_index(self) -> None:
        if path := self._layout.index:
            self.weight_map = await self._read_weight_map(path, self._layout.files[path])
            self._keep_names(path, in_index=memory.names_cost(self.weight_map))
            main = main_shards(self._layout, self.weight_map)
            nested = {path: main[path] for path in main if path not in self._layout.candidates}
            self.budget.keep(memory.PER_SHARD * len(nested), "its keys")
            await self.read_headers(nested)

    async def read_headers(self, shards: Mapping[str, StoredObject]) -> None:
        async def read(path: str) -> None:
            try:
                raw = await self._read_header(path, shards[path])
                async with self._turn:  # Other reads and the routes go on between two headers.
                    await asyncio.sleep(0)
                    self.headers[path] = self._parse(raw, path, shards[path])
            except ModelstageError as error:
                if error.reason not in _HARMLESS_IN_A_LEFTOVER:
                    raise
                # A copy, since its traceback holds all that was parsed.
                self.headers[path] = error.replace()

        await gather_or_cancel(map(read, shards))

    async def _read_weight_map(self, path: str, stored: StoredObject) -> dict[str, str]:
        limits.check(stored.size, limits.MAX_INDEX_BYTES, f"bytes in {path}")
        if kept := stored.size <= _LARGEST_KEPT_INDEX:
            self.budget.keep(stored.size, path)
        else:
            self.budget.check(2 * stored.size, path)
        data = await self._verifier.read(path, stored, self._on_disk(path, stored))
        check_not_placeholder(data[:KIB], path)
        limits.check_json(data, path)
        if kept:
            self.index[path] = data
            self.budget.step(memory.index_cost(data), path)
        else:
            self.budget.check(len(data) + memory.index_cost(data), path)
        return parse_index(data, path)

    async def _read_header(self, path: str, stored: StoredObject) -> bytes:
        if staged := self._on_disk(path, stored):
            staged = staged[: self._charge_header(staged, path, stored)]
            await self._store.probe(stored)  # Permissions can change while the object does not.
        return await self._verifier.header(path, stored, lambda: self._fetch_header(path, stored), staged)

    def _charge_header(self, start: bytes, path: str, stored: StoredObject) -> int:
        """Returns its length. One that is read again is not charged again."""
        length = header_length(start, stored.size, path)
        more = max(0, length - self._charged.get(path, 0))
        limits.check(self._header_bytes + more, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in all shards")
        self._header_bytes += more
        self._charged[path] = self._charged.get(path, 0) + more
        self.budget.keep(more, f"the header of {path}")
        self.budget.step(length, f"the header of {path}")
        return length

    async def _fetch_header(self, path: str, stored: StoredObject) -> bytes:
        # Never the whole object, so that a store which ignores Range is always found out.
        first = min(_FIRST_READ, stored.size - 1) if stored.size > LENGTH_BYTES else stored.size
        raw = await self._store.read(stored, 0, first)
        length = self._charge_header(raw, path, stored)
        if len(raw) >= length:
            return raw[:length]
        whole = io.BytesIO(raw.ljust(length))  # Buffers that grow side by side would leave holes in the heap.
        whole.seek(len(raw))
        await self._store.copy(stored, whole.write, len(raw), length)
        return whole.getvalue()

    def _parse(self, raw: bytes, path: str, stored: StoredObject) -> Header:
        what = f"the header of {path}"
        limits.check_json(raw[LENGTH_BYTES:], path)
        self.budget.step(memory.header_cost(raw[LENGTH_BYTES:]), what)
        tensors = parse_header(raw, stored.size, path)
        self._tensors += len(tensors)
        limits.check(self._tensors, limits.MAX_TENSORS, "tensors in all shards")
        self._keep_names(what, in_header=memory.names_cost([tensor.name for tensor in tensors]))
        return Header.of(raw, tensors)

    def _keep_names(self, what: str, *, in_index: int = 0, in_header: int = 0) -> None:
        """The plan holds a header's name only where the index does not."""
        before = max(self._index_names, self._header_names)
        self._index_names += in_index
        self._header_names += in_header
        self.budget.keep(max(self._index_names, self._header_names) - before, what)
