"""Reads and verifies what is staged: small files, and the headers of shards. What fails is read again."""

import hashlib
import io
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check, FileTally, first_failed
from modelstage.integrity.demand import Demands
from modelstage.integrity.evidence import Evidence, no_evidence, read_evidence
from modelstage.model import limits
from modelstage.model.headers import LENGTH_BYTES, header_length
from modelstage.model.layout import holds_weights
from modelstage.model.listing import StoredObject
from modelstage.model.paths import EVIDENCE_FILES
from modelstage.model.plan import Plan
from modelstage.proof import evidence_to_read
from modelstage.staging.request import OnDisk
from modelstage.status.progress import Progress
from modelstage.status.records import NO_CHECK
from modelstage.stores.interface import Store
from modelstage.stores.retry import note_retry
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import gather_or_cancel, in_thread

T = TypeVar("T")
Sink = Callable[[bytes], object]

_MD5 = re.compile("[0-9a-f]{32}")
_SAMPLES = ("adapter_config.json", "config.json", "params.json", "tokenizer_config.json")
_FIRST_READ = 64 * KIB  # Most headers fit, which saves a round trip.
_MOST_READS = 3
_CHEAP_TO_READ = MIB  # Up to this size, trying the ETag is cheaper than asking the store about it.


class FileVerifier:
    """Without `evidence`, verification is off, and this only reads."""

    def __init__(self, store: Store, on_disk: OnDisk, evidence: Evidence | None = None) -> None:
        self.evidence = evidence or Evidence()
        self.methods: dict[str, str] = {}
        """By path, what has verified each whole file."""
        self.contents: dict[str, bytes] = {}
        """The files that were read for the plan, as they were judged."""
        self._store = store
        self._on_disk = on_disk
        self._on = evidence is not None

    @classmethod
    async def open(
        cls, store: Store, files: Mapping[str, StoredObject], demands: Demands, on_disk: OnDisk
    ) -> "FileVerifier":
        """Reads the list, and checks the signature, before any other file is staged."""
        most = evidence_to_read(files, demands)
        wanted = {path: files[path] for path in most}
        for path, stored in wanted.items():
            limits.check(stored.size, most[path], f"bytes in {path}")

        async def attempt(again: bool) -> FileVerifier:
            found = {p: (None if again else on_disk(p, s)) or await store.read(s) for p, s in wanted.items()}
            verifier = cls(store, on_disk, await in_thread(lambda: read_evidence(found, demands, files)))
            verifier.contents = found
            return verifier

        return await _twice(store.progress, attempt) if wanted else await attempt(False)

    async def copy(self, path: str, stored: StoredObject, start: Callable[[], Sink]) -> None:
        """`start` gives an empty sink for each attempt."""
        if not self._on:
            return await self._store.copy(stored, start())
        checks = [] if path in EVIDENCE_FILES else self.evidence.file_checks(path, stored.size)
        method = self.evidence.method if checks else None
        if not checks:
            cheap = _MD5.fullmatch(stored.etag) and stored.size <= _CHEAP_TO_READ
            seen = [await self._md5_of(stored, start())] if cheap else []
            if stored.etag not in seen and (found := await self._store.checksum(stored)).crc:
                checks = [found.crc]
            elif seen or (_MD5.fullmatch(stored.etag) and not found.encrypted):
                return await self._copy_by_etag(path, stored, start, seen)

        failures: list[Check] = []

        async def attempt(_: bool) -> None:
            if failed := await self._copy(stored, start(), checks):
                failures.append(failed)
                raise self._mismatch(path, stored, failed, twice=failures.count(failed) > 1)

        try:
            await _twice(self._store.progress, attempt)
        except ModelstageError as error:
            if error.reason is not Reason.CONTENT_MISMATCH or await self._store.stands_by(stored, checks[0]):
                raise
        else:
            if checks:
                self.methods[path] = method or checks[0].algorithm

    async def _copy_by_etag(
        self, path: str, stored: StoredObject, start: Callable[[], Sink], seen: list[str]
    ) -> None:
        """An ETag may only look like an MD5, so it refuses nothing. Then two reads in a row must agree."""
        while stored.etag not in seen and not (len(seen) > 1 and seen[-1] == seen[-2]):
            if len(seen) == _MOST_READS:
                raise self._unsteady(path, stored, stored.size)
            seen.append(await self._md5_of(stored, start()))
        if len(set(seen)) > 1:
            note_retry(self._unsteady(path, stored, stored.size), self._store.progress)
        if stored.etag in seen:
            self.methods[path] = "md5"

    async def _md5_of(self, stored: StoredObject, sink: Sink) -> str:
        digest = hashlib.md5(usedforsecurity=False)

        def tee(chunk: bytes) -> None:
            digest.update(chunk)
            sink(chunk)

        await self._store.copy(stored, tee)
        return digest.hexdigest()

    def _unsteady(self, path: str, stored: StoredObject, size: int) -> ModelstageError:
        problem = f"Bytes 0-{size - 1} of {self._store.describe(stored.key)} differ between reads."
        return self._mismatch(path, stored, Check(0, size, "md5", b"")).replace(problem)

    async def read(self, path: str, stored: StoredObject) -> bytes:
        """Into `contents`. An earlier run's copy is taken, unless the evidence speaks against it."""
        data, buffer = self._on_disk(path, stored), io.BytesIO()

        def start() -> Sink:
            buffer.seek(0)
            return buffer.write

        if not data or first_failed(self.evidence.file_checks(path, stored.size), [data]):
            await self.copy(path, stored, start)
            data = buffer.getvalue()
        self.contents[path] = data
        return data

    async def header(self, path: str, stored: StoredObject, count: Callable[[int], int]) -> bytes:
        """`count` is given its length before it is read, and returns that or refuses it.

        Only a list has a digest of it. Otherwise it is verified with its shard, when that streams.
        By then a damaged one would fail every restart, so it is also held to a second read now.
        """
        listed = path in (self.evidence.listed or ())  # Any other is a leftover, or is refused later.
        check = self.evidence.header_check(path, stored.size) if listed else None
        if staged := self._on_disk(path, stored):
            staged = staged[: count(header_length(staged, stored.size, path))]
            await self._store.probe(stored)  # Permissions can change while the object does not.
            if not (check and (len(staged) != check.end or first_failed([check], [staged]))):
                return staged

        async def read() -> bytes:
            # Never the whole object, so that a store which ignores Range is always found out.
            first = min(_FIRST_READ, stored.size - 1) if stored.size > LENGTH_BYTES else stored.size
            raw = await self._store.read(stored, 0, first)
            length = count(header_length(raw, stored.size, path))
            if len(raw) >= length:
                return raw[:length]
            whole = io.BytesIO(raw.ljust(length))  # Buffers that grow side by side leave holes in the heap.
            whole.seek(len(raw))
            await self._store.copy(stored, whole.write, len(raw), length)
            return whole.getvalue()

        async def attempt(_: bool) -> bytes:
            try:
                raw = await read()
            except ModelstageError as error:  # Its length may be what is damaged.
                if check and error.reason in (Reason.SHARD_CORRUPT, Reason.LIMIT_EXCEEDED):
                    raise self._mismatch(path, stored, check) from None
                raise
            if check and (len(raw) != check.end or first_failed([check], [raw])):
                raise self._mismatch(path, stored, check)
            if not check and await self._copy(stored, len, [_sha256_of(raw)], len(raw)):
                raise self._unsteady(path, stored, len(raw))
            return raw

        return await _twice(self._store.progress, attempt) if self._on else await read()

    async def etags_follow_content(self, files: Mapping[str, StoredObject]) -> bool:
        """Some gateways make ETags up. One small file shows it, which is read here instead of later."""
        if not (self._store.connection and self._store.connection.endpoint):
            return True  # AWS promises it, and a folder's are times already.
        for path in (name for name in _SAMPLES if name in files and files[name].size <= _CHEAP_TO_READ):
            whole = hashlib.md5(await self.read(path, files[path]), usedforsecurity=False)
            in_one_part = hashlib.md5(whole.digest(), usedforsecurity=False).hexdigest() + "-1"
            is_md5 = files[path].etag.lower() in (whole.hexdigest(), in_one_part)
            return is_md5 or (await self._store.checksum(files[path])).encrypted
        return False

    async def finish(self, plan: Plan) -> None:
        """Once all small files are read."""
        if self.evidence.demands and not self.evidence.method:
            lacking = [p for p, method in (await self.shard_methods(plan)).items() if method == NO_CHECK]
            if lacking := lacking + [p for p in plan.files if holds_weights(p) and p not in self.methods]:
                raise no_evidence(lacking)

    async def shard_methods(self, plan: Plan) -> dict[str, str]:
        """What a load would verify each shard by."""
        if self.evidence.method or not self._on:
            return dict.fromkeys(plan.shards, self.evidence.method or NO_CHECK)
        found = await gather_or_cancel(self._store.checksum(shard.stored) for shard in plan.shards.values())
        methods = (each.crc.algorithm if each.crc else NO_CHECK for each in found)
        return dict(zip(plan.shards, methods, strict=True))

    async def _copy(
        self, stored: StoredObject, sink: Sink, checks: list[Check], end: int | None = None
    ) -> Check | None:
        """Returns the first check that failed."""
        tally = FileTally(checks)

        def tee(chunk: bytes) -> None:
            tally.update(chunk)
            sink(chunk)

        await self._store.copy(stored, tee, 0, end)
        return tally.failed()

    def _mismatch(
        self, path: str, stored: StoredObject, check: Check, twice: bool = False
    ) -> ModelstageError:
        where = self._store.describe(stored.key)
        return self.evidence.mismatch(where, check, uri=self._store.uri(stored.key), path=path, twice=twice)


async def _twice(progress: Progress, attempt: Callable[[bool], Awaitable[T]]) -> T:
    """Any fault in the content may have come about on the way. It counts as a retry only if it did."""
    try:
        return await attempt(False)
    except ModelstageError as error:
        if not error.reason.about_the_model or error.reason is Reason.SOURCE_CHANGED:
            raise
        first = error.replace()
    result = await attempt(True)
    note_retry(first, progress)
    return result


def _sha256_of(data: bytes) -> Check:
    return Check(0, len(data), "sha256", hashlib.sha256(data).digest())
