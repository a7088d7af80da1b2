"""Reads and hashes a model's files once, in fixed memory, and holds them to all that is known of them."""

import asyncio
import contextlib
import functools
import hashlib
import mmap
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import HASHES, Check, FileTally, first_failed
from modelstage.integrity.digest_list import PART_HASH, ListedFile, part_sizes
from modelstage.model.headers import header_length, parse_header
from modelstage.model.listing import StoredObject
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.publishing.contents import Contents
from modelstage.publishing.earlier import RESTORE, RESTORE_SIGNED, Earlier
from modelstage.status.logs import is_terminal, log
from modelstage.status.progress_bar import Bar, progress_bar
from modelstage.stores.interface import GIT_BLOB, Send, Store
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import cancel, gather_or_cancel, in_thread

SMALLEST_PART = 16 * MIB
_MOST_PARTS = 10_000  # Of one upload to S3.
_MEMORY = 256 * MIB
_LOG_SECONDS = 10.0
_FILES_AT_ONCE = 8  # One file's SHA-256 can use only one core.
_DAMAGED = "Restore the file from a sound copy. If it is sound, check for a cache or proxy on the way."
_MISSTATED = (
    "Compare the file with its original. If it differs, restore it. "
    "If not, the store's checksum is wrong: push the original instead."
)


class Buffers:
    """Each holds one part. They are used again, because fresh memory costs more than hashing it does."""

    def __init__(self, largest_file: int) -> None:
        self.part_size = max(SMALLEST_PART, -(-largest_file // (_MOST_PARTS * MIB)) * MIB)
        self.count = max(1, _MEMORY // self.part_size)
        self._free: list[mmap.mmap] = []
        self._turns = asyncio.Semaphore(self.count)

    def parts_in(self, size: int) -> int:
        return max(1, -(-size // self.part_size))

    async def read(
        self,
        store: Store,
        stored: StoredObject,
        in_order: Callable[[memoryview], Awaitable[None]],
        then: Callable[[int, memoryview], Awaitable[None]],
    ) -> None:
        """Several parts are read at once. Each goes to `in_order` in its turn, and on to `then` by number."""
        count = self.parts_in(stored.size)
        unclaimed, numbers = count, iter(range(count))
        passed: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        passed[-1].set()

        async def lane() -> None:
            nonlocal unclaimed
            while unclaimed:
                unclaimed -= 1
                async with self._take() as buffer:
                    # Only now, so that no part waits for an earlier one that has no buffer.
                    number = next(numbers)
                    start = number * self.part_size
                    data = buffer[: stored.size - start]
                    await store.read_into(stored, data, start)
                    await passed[number - 1].wait()
                    del passed[number - 1]
                    await in_order(data)
                    passed[number].set()
                    await then(number, data)

        await gather_or_cancel(lane() for _ in range(min(count, self.count)))

    @contextlib.asynccontextmanager
    async def _take(self) -> AsyncIterator[memoryview]:
        async with self._turns:
            # A page of a new one takes memory only once it is written.
            buffer = self._free.pop() if self._free else mmap.mmap(-1, self.part_size, mmap.MAP_PRIVATE)
            yield memoryview(buffer)
            self._free.append(buffer)  # Not after a failure: a thread may still be writing to it.


class FileHasher:
    """Makes the file's entry in the list. It also answers for `signed`, and for whole-file `checks`."""

    def __init__(
        self, size: int, part_sizes: tuple[int, ...], checks: Iterable[Check | None], signed: Sequence[Check]
    ) -> None:
        self.signed = FileTally(signed)
        self._size = size
        self._parts = _Parts(part_sizes)
        self._hashes: dict[str, Any] = {"sha256": hashlib.sha256()}
        self._tallies: dict[Check, FileTally] = {}
        for check in filter(None, checks):
            if check.algorithm == GIT_BLOB:
                self._hashes[GIT_BLOB] = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
            elif check.algorithm != "sha256":
                self._tallies[check] = FileTally([check])

    async def update(self, data: memoryview) -> None:
        """SHA-256 has a thread to itself, since it is the slowest and cannot be split."""
        sha256, *others = self._hashes.values()
        others += [self._parts, self.signed, *self._tallies.values()]

        def update_others() -> None:
            for each in others:
                each.update(data)

        await gather_or_cancel([in_thread(lambda: sha256.update(data)), in_thread(update_others)])

    @functools.cached_property
    def listed(self) -> ListedFile:
        parts = b"".join(self._parts.digests).hex()
        return ListedFile(self._size, self._hashes["sha256"].hexdigest(), self._parts.sizes, parts)

    def passes(self, check: Check) -> bool:
        if tally := self._tallies.get(check):
            return not tally.failed()
        return bool(self._hashes[check.algorithm].digest() == check.value)


class _Parts:
    """A digest for each run of bytes of these sizes."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.digests: list[bytes] = []
        self._coming = iter(sizes)
        self._current, self._left = HASHES[PART_HASH](), next(self._coming, 0)

    def update(self, data: memoryview) -> None:
        while data and self._left:
            piece, data = data[: self._left], data[self._left :]
            self._current.update(piece)
            self._left -= len(piece)
            if not self._left:
                self.digests.append(self._current.digest())
                self._current, self._left = HASHES[PART_HASH](), next(self._coming, 0)


class Reader:
    """`hashed` has the entry of each file that has been read."""

    def __init__(self, store: Store, contents: Contents, earlier: Earlier) -> None:
        self.hashed: dict[str, ListedFile] = {}
        self.buffers = Buffers(max(stored.size for stored in contents.files.values()))
        self.store = store
        self.contents = contents
        self.earlier = earlier
        self._done = Counter[str]()  # Bytes by file, so that one which is read again is not counted twice.

    @contextlib.asynccontextmanager
    async def showing_progress(self, verb: str) -> AsyncIterator[None]:
        """A bar on a terminal, and elsewhere an occasional log line."""
        total, began = sum(stored.size for stored in self.contents.files.values()), time.monotonic()

        async def keep_logging() -> None:
            while not is_terminal():
                await asyncio.sleep(_LOG_SECONDS)
                log.info(verb, done_bytes=self._done.total(), total_bytes=total)

        task = asyncio.create_task(keep_logging())
        try:
            async with progress_bar(lambda: Bar.of_bytes(verb, self._done.total(), total, began=began)):
                yield
        finally:
            await cancel(task)

    async def read(self, path: str, send: Send | None = None, also: Check | None = None) -> FileHasher:
        """The last part is sent only if the file is sound. The result can also answer for one more check."""
        try:
            return await self._read(path, send, also)
        except ModelstageError as error:
            if error.reason is not Reason.CONTENT_MISMATCH:
                raise
            log.warning("reading_again", path=path, message=error.problem)
        return await self._read(path, send, also)

    async def is_same(self, path: str, store: Store, copy: StoredObject) -> bool:
        """Whether the copy has this file's bytes. Only one of the two is read, where that can tell."""
        if copy.size != self.contents.files[path].size:
            return False
        published = self.store.published_digest(self.contents.files[path])
        if not published:
            crc = (await store.checksum(copy)).crc
            original = await self.read(path, also=crc)
            if crc and original.passes(crc):
                return True

        async def count(_: int, data: memoryview) -> None:
            self._done[path] += len(data)

        for _ in range(2):  # The first read may have been damaged on its way.
            header, hasher = await self._begin(path, published)
            await self.buffers.read(store, copy, hasher.update, count)
            if hasher.passes(published) if published else hasher.listed == self.hashed[path]:
                await self._accept(path, header, hasher)
                return True
        return False

    async def _read(self, path: str, send: Send | None, also: Check | None) -> FileHasher:
        stored = self.contents.files[path]
        known = self.store.published_digest(stored) or (await self.store.checksum(stored)).crc
        header, hasher = await self._begin(path, known, also)
        last, faults = self.buffers.parts_in(stored.size) - 1, []

        async def pass_on(number: int, data: memoryview) -> None:
            try:
                if number == last:
                    await self._confirm(path, hasher, known)
                    await self._accept(path, header, hasher)
            except ModelstageError as error:
                faults.append(error)  # The other parts end first, or they could overtake their replacements.
                return
            if send:
                await send(number, data)
            self._done[path] += len(data)

        await self.buffers.read(self.store, stored, hasher.update, pass_on)
        if faults:
            raise faults[0]
        return hasher

    async def _begin(self, path: str, *checks: Check | None) -> tuple[bytes, FileHasher]:
        self._done[path] = 0
        stored = self.contents.files[path]
        signed = self.earlier.signed_checks(path, stored.size) if path in self.contents.listed else []
        if not path.endswith(".safetensors"):
            return b"", FileHasher(stored.size, (), checks, signed)
        if shard := self.contents.model.plan.shards.get(path):
            header = shard.header.raw
        else:
            start = await self.store.read(stored, 0, min(stored.size, KIB))
            header = await self.store.read(stored, 0, header_length(start, stored.size, path))
        # Here and not in a thread, so that only one parsed header is in memory at a time.
        sizes = part_sizes(len(header), parse_header(header, stored.size, path))
        return header, FileHasher(stored.size, sizes, checks, signed)

    async def _confirm(self, path: str, hasher: FileHasher, known: Check | None) -> None:
        stored = self.contents.files[path]
        if known and not hasher.passes(known) and await self.store.stands_by(stored, known):
            raise self._mismatch(path, known, f"the {known.algorithm} that its source states", _MISSTATED)

    async def _accept(self, path: str, header: bytes, hasher: FileHasher) -> None:
        await self.contents.confirm_unchanged(self.store, [path])
        found = hasher.listed
        # The header decided where the parts are cut, so it must be the one among the hashed bytes.
        if header and (first := first_failed([next(found.parts())], [header])):
            raise self._mismatch(path, first, "the header that was read before")
        for expected, what, remedy in (
            (self.earlier.listed or {}, DIGEST_LIST, RESTORE),
            (self.hashed, "what was read before", _DAMAGED),
        ):
            if (entry := expected.get(path, found)) != found:
                pairs = zip(entry.parts(), found.parts(), strict=False)
                part = next((theirs for theirs, ours in pairs if theirs != ours), entry.whole())
                raise self._mismatch(path, part, what, remedy)
        if failed := hasher.signed.failed():
            raise self._mismatch(path, failed, SIGNATURE, RESTORE_SIGNED)
        self.hashed[path] = found

    def _mismatch(self, path: str, check: Check, what: str, remedy: str = _DAMAGED) -> ModelstageError:
        key, span = self.contents.files[path].key, f"{check.start}-{max(0, check.end - 1)}"
        problem = f"Bytes {span} of {self.store.describe(key)} do not match {what}."
        return ModelstageError(
            Reason.CONTENT_MISMATCH, problem, remedy, uri=self.store.uri(key), path=path, byte_range=span
        )


async def for_each_file(paths: Iterable[str], work: Callable[[str], Awaitable[object]]) -> None:
    """A few at a time, in this order."""
    queue = iter(paths)

    async def worker() -> None:
        for path in queue:
            await work(path)

    await gather_or_cancel(worker() for _ in range(_FILES_AT_ONCE))
