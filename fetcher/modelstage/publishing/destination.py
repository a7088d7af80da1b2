"""The folder that a push writes to. Nothing in it is ever replaced by other bytes."""

import dataclasses
from collections.abc import Collection

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import EVIDENCE_FILES, folders_of
from modelstage.model.skip_rules import FOREIGN_WEIGHTS, PICKLED_WEIGHTS, Selection, filter_listing
from modelstage.publishing.contents import Contents, read_evidence
from modelstage.publishing.nesting import outer_evidence
from modelstage.staging.listing import list_tree
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import resolve_model
from modelstage.stores.interface import KeyTaken, Store


class Destination:
    """It is judged as a server would see it: with --include, and with no other choice of files."""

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
