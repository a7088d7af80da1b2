"""Reads the index and the shards' headers, within the limits, and has the plan made from them."""

import asyncio
import io
from collections.abc import Mapping

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.contents import check_not_placeholder
from modelstage.model.headers import LENGTH_BYTES, header_length, parse_header
from modelstage.model.layout import Layout
from modelstage.model.listing import StoredObject
from modelstage.model.plan import Plan, main_shards, make_plan
from modelstage.model.tensor_index import Header, parse_index
from modelstage.staging.reuse import OnDisk
from modelstage.staging.verifier import FileVerifier
from modelstage.stores.interface import Store
from modelstage.system.sizes import KIB
from modelstage.system.tasks import gather_or_cancel, in_thread

_FIRST_READ = 64 * KIB  # Most headers fit, which saves a round trip.
_HARMLESS_IN_A_LEFTOVER = (Reason.SHARD_CORRUPT, Reason.PLACEHOLDER_FILE, Reason.ACCESS_DENIED)


async def read_plan(
    store: Store, layout: Layout, on_disk: OnDisk, verifier: FileVerifier
) -> tuple[Plan, dict[str, bytes]]:
    """The plan, and the index as it was read."""
    limits.check(len(layout.files) + len(layout.candidates), limits.MAX_FILES, "files in the model")
    if layout.kind in ("adapter", "tokenizer"):
        return Plan(layout.kind, layout.files, {}, layout.skipped, []), {}
    reader = _Reader(store, layout, on_disk, verifier)
    await gather_or_cancel([reader.read_index(), reader.read_headers(layout.candidates)])
    return await in_thread(lambda: make_plan(layout, reader.weight_map, reader.headers)), reader.index


class _Reader:
    """Counts each header before it is read. It parses one thing at a time."""

    def __init__(self, store: Store, layout: Layout, on_disk: OnDisk, verifier: FileVerifier) -> None:
        self.headers: dict[str, Header | ModelstageError] = {}
        self.index: dict[str, bytes] = {}
        self.weight_map: dict[str, str] | None = None
        self._turn = asyncio.Lock()
        self._store = store
        self._layout = layout
        self._on_disk = on_disk
        self._verifier = verifier
        self._sizes: dict[str, int] = {}
        self._header_bytes = self._tensors = 0

    async def read_index(self) -> None:
        if not (path := self._layout.index):
            return
        stored = self._layout.files[path]
        limits.check(stored.size, limits.MAX_INDEX_BYTES, f"bytes in {path}")
        self.index[path] = data = await self._verifier.read(path, stored, self._on_disk(path, stored))
        check_not_placeholder(data[:KIB], path)
        self.weight_map = parse_index(data, path)
        main = main_shards(self._layout, self.weight_map)
        await self.read_headers({path: main[path] for path in main if path not in self._layout.candidates})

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

    async def _read_header(self, path: str, stored: StoredObject) -> bytes:
        if staged := self._on_disk(path, stored):
            staged = staged[: self._count(path, header_length(staged, stored.size, path))]
            await self._store.probe(stored)  # Permissions can change while the object does not.
        return await self._verifier.header(path, stored, lambda: self._fetch_header(path, stored), staged)

    def _count(self, path: str, size: int) -> int:
        """A header that is read again is not counted again."""
        self._header_bytes += size - self._sizes.get(path, 0)
        self._sizes[path] = size
        limits.check(self._header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in all shards")
        return size

    async def _fetch_header(self, path: str, stored: StoredObject) -> bytes:
        # Never the whole object, so that a store which ignores Range is always found out.
        first = min(_FIRST_READ, stored.size - 1) if stored.size > LENGTH_BYTES else stored.size
        raw = await self._store.read(stored, 0, first)
        length = self._count(path, header_length(raw, stored.size, path))
        if len(raw) >= length:
            return raw[:length]
        whole = io.BytesIO(raw.ljust(length))  # Buffers that grow side by side would leave holes in the heap.
        whole.seek(len(raw))
        await self._store.copy(stored, whole.write, len(raw), length)
        return whole.getvalue()

    def _parse(self, raw: bytes, path: str, stored: StoredObject) -> Header:
        self._count(path, LENGTH_BYTES + limits.text_size(raw[LENGTH_BYTES:]))
        tensors = parse_header(raw, stored.size, path)
        self._tensors += len(tensors)
        limits.check(self._tensors, limits.MAX_TENSORS, "tensors in all shards")
        return Header.of(raw, tensors)
