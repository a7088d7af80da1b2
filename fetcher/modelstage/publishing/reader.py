"""Reads a model's files once, hashing them, and holds them to all that is known of their content."""

from collections.abc import Awaitable, Callable, Iterable

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.integrity.digest_list import ListedFile, part_sizes
from modelstage.integrity.tally import first_failed
from modelstage.model.headers import header_length, parse_header
from modelstage.model.listing import StoredObject
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.publishing.buffers import Buffers
from modelstage.publishing.contents import Contents
from modelstage.publishing.earlier import RESTORE, RESTORE_SIGNED, Earlier
from modelstage.publishing.hashing import FileHasher
from modelstage.publishing.meter import Meter
from modelstage.status.logs import log
from modelstage.stores.interface import Send, Store
from modelstage.system.sizes import KIB
from modelstage.system.tasks import gather_or_cancel

_FILES_AT_ONCE = 8  # One file's SHA-256 can use only one core.
_DAMAGED = "Restore the file from a sound copy. If it is sound, check for a cache or proxy on the way."
_MISSTATED = (
    "Compare the file with its original. If it differs, restore it. "
    "If not, the store's checksum is wrong: push the original instead."
)


class Reader:
    """`hashed` has the entry of each file that has been read."""

    def __init__(self, store: Store, contents: Contents, verb: str, earlier: Earlier) -> None:
        self.hashed: dict[str, ListedFile] = {}
        self.buffers = Buffers(max(stored.size for stored in contents.files.values()))
        self.store = store
        self.contents = contents
        self.meter = Meter(verb, sum(stored.size for stored in contents.files.values()))
        self.earlier = earlier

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
            self.meter.advance(path, len(data))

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
            self.meter.advance(path, len(data))

        await self.buffers.read(self.store, stored, hasher.update, pass_on)
        if faults:
            raise faults[0]
        return hasher

    async def _begin(self, path: str, *checks: Check | None) -> tuple[bytes, FileHasher]:
        self.meter.restart(path)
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
