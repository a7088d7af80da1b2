"""Copies a model to a bucket, in an order that never shows a reader half of one."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.digest_list import ListedFile, digest_of
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, folders_of
from modelstage.model.skip_rules import FOREIGN_WEIGHTS, PICKLED_WEIGHTS, Selection, filter_listing
from modelstage.publishing.contents import Contents, for_push, read_evidence
from modelstage.publishing.earlier import Earlier, Signer, digests_to_sign, outer_evidence, why_outdated
from modelstage.publishing.reader import Reader, for_each_file
from modelstage.staging.listing import list_tree
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import resolve_model
from modelstage.status.logs import log
from modelstage.stores.interface import KeyTaken, Store

# Without these a folder is no model. Of a model that has two, the first already gives it its right kind.
_MARKERS = ("params.json", "config.json", "adapter_config.json")


class Destination:
    """The folder that a push writes to. Nothing in it is ever replaced by other bytes.

    It is judged as a server would see it: with --include, and with no other choice of files.
    """

    def __init__(self, store: Store, request: StageRequest, contents: Contents) -> None:
        self.store = store
        self.folder = request.source
        self.selection = Selection(include=request.selection.include)
        self._request = dataclasses.replace(request, selection=self.selection, timeout=0)  # Never wait.
        self._contents = contents

    def key(self, path: str) -> str:
        return self.folder.prefix + path

    async def survey(self) -> Listing:
        """What is there. Raises if a server would take any of it for a part of the model that it is not."""
        ours = self._contents.files
        used = {folder for path in ours for folder in folders_of(path)}
        listing = await list_tree(
            self.store,
            self.folder.prefix,
            lambda name: None if name in used else self.selection.skips_folder(name),
        )
        together = dataclasses.replace(listing, objects=ours | listing.objects)
        kept, skipped = filter_listing(together, self.selection)
        if foreign := sorted(path for path in kept if path not in ours and path not in EVIDENCE_FILES):
            raise self.conflict(f"this push does not bring its {abbreviate(foreign)}", foreign[0])
        for path, stored in listing.objects.items():
            if path in ours and stored.size != ours[path].size:
                raise self.conflict(f"its {path} has {stored.size} bytes, not {ours[path].size}", path)
        if not listing.objects.keys() & self._contents.model.plan.shards:
            for path, why in skipped.items():
                if why in (FOREIGN_WEIGHTS, PICKLED_WEIGHTS) and "/" not in path and path not in ours:
                    raise self.conflict(f"nothing shows that its {path} is this model", path)
        return listing

    async def refuse_outer_model(self) -> None:
        async for _, objects in outer_evidence(self.store, self.folder):
            outer = next(self.store.uri(objects[name].key) for name in EVIDENCE_FILES if name in objects)
            raise ModelstageError(
                Reason.DESTINATION_CONFLICT,
                f"{self.folder} lies inside a published model, which would no longer match {outer}.",
                "Push to a folder beside that model.",
                uri=str(self.folder),
            )

    async def refuse_whole_model(self, missing: Collection[str]) -> None:
        """To add a file to a model that can be served, such as a chat template, is to change that model."""
        try:
            await resolve_model(self.store, self._request)
        except ModelstageError as error:
            if not error.reason.about_the_model:
                raise
            if error.reason is not Reason.UPLOAD_UNFINISHED:  # Which is said only of a whole one.
                return
        raise self.conflict(f"it is whole without {abbreviate(sorted(missing))}", min(missing))

    async def winner(self, path: str, taken: KeyTaken) -> StoredObject:
        """The object that a write has met."""
        if found := (await self.survey()).objects.get(path):
            return found
        if isinstance(taken.__cause__, ModelstageError):
            raise taken.__cause__
        uri = self.store.uri(self.key(path))
        problem = f"The store refuses to write {uri} because it exists, but does not list it."
        raise ModelstageError(
            Reason.STORE_REFUSED, problem, "Run this again. Check any cache or proxy.", uri=uri
        )

    async def put_evidence(self, path: str, data: bytes) -> bytes:
        """Returns what is there afterwards, which is another writer's if that came first."""
        try:
            await self.store.put(self.key(path), memoryview(data))
        except KeyTaken as taken:
            return await read_evidence(self.store, {path: await self.winner(path, taken)}, path) or b""
        return data

    def conflict(self, how: str, path: str) -> ModelstageError:
        where = self.store.describe(self.folder.prefix.removesuffix("/"))
        return ModelstageError(
            Reason.DESTINATION_CONFLICT,
            f"{where} holds other files or another model: {how}.",
            "Push each model and each revision to a folder of its own, or empty this one first.",
            uri=str(self.folder),
            path=path,
        )


async def push_model(source: Store, contents: Contents, dest: Destination, signer: Signer | None) -> str:
    """Returns the digest."""
    model = contents.model
    offered = {p: s for p, s in model.listing.objects.items() if not model.request.selection.excludes(p)}
    earlier = await Earlier.read(source, offered)
    found = (await dest.survey()).objects
    contents = await for_push(source, contents, earlier.counted, found)
    earlier.refuse_changes(contents)
    reader = Reader(source, contents, earlier)
    async with reader.showing_progress("pushing"):
        return await _Push(reader, dest, signer).run(found)


class _Push:
    """One push. All that is in the destination is judged before the first write."""

    def __init__(self, reader: Reader, dest: Destination, signer: Signer | None) -> None:
        self._reader = reader
        self._contents = reader.contents
        self._earlier = reader.earlier
        self._dest = dest
        self._signer = signer

    async def run(self, found: dict[str, StoredObject]) -> str:
        files = self._contents.files
        self._keep_signature(self._earlier.listed or {})
        missing = sorted(files.keys() - found.keys(), key=lambda path: (-files[path].size, path))
        last = self._last(found, missing)
        await self._judge(found, missing)

        body = [path for path in missing if path not in last]
        if body:  # The smallest goes alone. It finds out what the store permits, takes and checks.
            await self._send(body.pop())
        await for_each_file(body, self._send)
        await for_each_file(last, self._reader.read)
        # If a file was written after its turn, the later ones may be of another model.
        await self._contents.confirm_unchanged(self._reader.store, files)
        self._keep_signature(self._reader.hashed)
        await self._write_evidence(await self._dest.survey())
        for path in last:
            await self._send(path)

        # Only now is it certain that nobody can use those parts: every key is taken.
        large = [path for path in files if self._reader.buffers.parts_in(files[path].size) > 1]
        await for_each_file([*map(self._dest.key, large)], self._dest.store.abort_uploads)
        digest = digest_of(self._contents.entries(self._reader.hashed))
        log.info(
            "pushed",
            source=self._contents.model.folder,
            dest=self._dest.folder,
            digest=digest,
            sent_files=len(missing),
            sent_bytes=sum(files[path].size for path in missing),
            kept_files=len(files) - len(missing),
        )
        return digest

    def _keep_signature(self, hashed: Mapping[str, ListedFile]) -> None:
        if not self._signer:
            selection = self._dest.selection
            self._earlier.refuse_breaking(self._contents, hashed, selection, f"--exclude {SIGNATURE}")

    def _last(self, found: dict[str, StoredObject], missing: Sequence[str]) -> list[str]:
        """What keeps the folder from being a model. If a config is there already, only a shard can."""
        markers = [path for path in _MARKERS if path in missing]
        shards = self._contents.model.plan.main_shards
        smallest = [path for path in missing if path in shards][-1:]
        return markers + smallest if found.keys() & _MARKERS else markers

    async def _judge(self, found: dict[str, StoredObject], missing: Sequence[str]) -> None:
        if missing or DIGEST_LIST not in found:
            await self._dest.refuse_outer_model()
        evidence = {path: await read_evidence(self._dest.store, found, path) for path in EVIDENCE_FILES}
        if self._signer and (signature := evidence[SIGNATURE]) is not None:
            self._signer.check_may_replace(signature, self._dest.store.uri(found[SIGNATURE].key))
        lacking = self._contents.listed.keys() & missing
        shards = self._contents.model.plan.main_shards.keys()
        if lacking and not lacking & shards and DIGEST_LIST not in found and found.keys() & _MARKERS:
            await self._dest.refuse_whole_model(lacking)
        present = sorted(found.keys() & self._contents.files, key=lambda path: found[path].size)
        await for_each_file(present, lambda path: self._compare(path, found[path]))
        if found.keys() & EVIDENCE_FILES:
            await for_each_file(missing, self._reader.read)
            for path, data in evidence.items():
                self._judge_evidence(path, data)

    async def _compare(self, path: str, copy: StoredObject) -> None:
        if not await self._reader.is_same(path, self._dest.store, copy):
            raise self._dest.conflict(f"its {path} has other content", path)

    def _judge_evidence(self, path: str, data: bytes | None) -> None:
        if data is None:
            return
        if path == DIGEST_LIST and data != self._contents.digest_list(self._reader.hashed):
            raise self._dest.conflict(f"its {path} is not this model's", path)
        if (
            path == SIGNATURE
            and data != self._earlier.signature
            and (why := why_outdated(data, self._contents, self._reader.hashed, self._dest.selection))
        ):
            raise self._dest.conflict(why.removesuffix("."), path)
        if path == SIGNATURE and self._signer:
            self._signer.check_may_replace(data, self._dest.store.uri(self._dest.key(path)))

    async def _send(self, path: str) -> None:
        store, key = self._dest.store, self._dest.key(path)
        try:
            if self._reader.buffers.parts_in(self._contents.files[path].size) == 1:
                await self._reader.read(path, lambda _, data: store.put(key, data))
            else:
                await store.put_in_parts(key, lambda send: self._reader.read(path, send))
        except KeyTaken as taken:
            await self._compare(path, await self._dest.winner(path, taken))

    async def _write_evidence(self, listing: Listing) -> None:
        dest = self._dest
        there = await read_evidence(dest.store, listing.objects, DIGEST_LIST)
        if there is None:
            there = await dest.put_evidence(DIGEST_LIST, self._contents.digest_list(self._reader.hashed))
        self._judge_evidence(DIGEST_LIST, there)

        there = await read_evidence(dest.store, listing.objects, SIGNATURE)
        self._judge_evidence(SIGNATURE, there)
        signature = self._signature(listing, there)
        if signature and there is None:
            self._judge_evidence(SIGNATURE, await dest.put_evidence(SIGNATURE, signature))
        elif signature and signature != there and self._signer:  # The same key and model, with a new README.
            await dest.store.put(dest.key(SIGNATURE), memoryview(signature), replace=True)

    def _signature(self, listing: Listing, there: bytes | None) -> bytes | None:
        if not self._signer:
            return self._earlier.signature
        digests = digests_to_sign(self._reader.hashed, self._contents.digest_list(self._reader.hashed))
        return self._signer.sign(self._dest.folder.name, digests, listing, there)
