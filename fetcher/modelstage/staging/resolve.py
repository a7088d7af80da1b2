"""From a request to exactly what the model consists of. Every command judges a model here."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from msgspec import UNSET, UnsetType

import modelstage
from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.manifest import Manifest, Shard, StagedFile, check_revision
from modelstage.model import limits
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX, Layout, choose_layout
from modelstage.model.listing import Listing
from modelstage.model.litter import tool_folder
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, folders_of
from modelstage.model.plan import Plan, revision_of
from modelstage.model.skip_rules import filter_listing
from modelstage.model.small_files import Read, bytes_to_check, check_small_files
from modelstage.model.unfinished import check_finished, overwrite_under_way, unfinished_files
from modelstage.staged import ShardRead, StagedModel, shard_read
from modelstage.staging.causes import encoding_warnings, explained
from modelstage.staging.etags import are_made_up, are_shown_to_follow
from modelstage.staging.headers import read_plan
from modelstage.staging.listing import list_model, list_tree
from modelstage.staging.request import StageRequest
from modelstage.staging.reuse import reader_of
from modelstage.staging.sub_models import skip_other_models
from modelstage.staging.suggestions import no_model
from modelstage.staging.verifier import FileVerifier
from modelstage.stores.connection import Connection
from modelstage.stores.interface import Store, source_changed
from modelstage.stores.location import Location
from modelstage.stores.retry import note_retry
from modelstage.system.sizes import format_size
from modelstage.system.tasks import cancel, in_thread

_LONGEST_PAUSE = 10.0
_OF_ONE_SET = (HF_INDEX, MISTRAL_INDEX, "params.json")


@dataclass(frozen=True)
class ResolvedModel:
    """One revision, judged from its listing, index and headers. Its other files have not been read."""

    request: StageRequest
    connection: Connection | None
    folder: Location
    listing: Listing
    plan: Plan
    index: dict[str, bytes]
    revisions: tuple[str, ...]
    """The one to print, and all others that satisfy a pin: see `Manifest.revision_alias`."""
    digest: str | None
    verifier: FileVerifier
    """Read the small files through it."""
    dated: bool
    """Whether an object's version includes its time, because its ETag may not follow its content."""
    earlier: StagedModel | None
    """What may be reused."""

    def manifest(self, files: dict[str, StagedFile]) -> Manifest:
        evidence = self.verifier.evidence
        return Manifest(
            release=modelstage.__version__,
            source=str(self.request.source),
            name=self.folder.name,
            kind=self.plan.kind,
            revision=self.revisions[0],
            revision_alias="".join(self.revisions[1:2]),
            more_aliases=self.revisions[2:],
            digest=self.digest,
            signer=evidence.signer,
            demands=self.request.policy.demands,
            bucket=self.folder.bucket,
            connection=self.connection,
            selection=self.request.selection,
            files={p: replace(files[p], modified=self._time_of(p)) for p in sorted(files)},
            shards={
                path: Shard(
                    key=s.stored.key,
                    size=s.stored.size,
                    etag=s.stored.etag,
                    modified=self._time_of(path),
                    skip=s.skip,
                    side=s.side,
                    sha256=evidence.sha256(path, s.stored.size) or UNSET,
                )
                for path, s in self.plan.shards.items()
            },
        )

    def _time_of(self, path: str) -> float | UnsetType:
        return (self.plan.files.get(path) or self.plan.shards[path].stored).modified if self.dated else UNSET

    def reads(self) -> Iterator[ShardRead]:
        for path, shard in self.manifest({}).shards.items():
            yield shard_read(path, shard, self.plan.shards[path].header.raw)


async def resolve_model(
    store: Store,
    request: StageRequest,
    earlier: StagedModel | None = None,
    *,
    on_listed: Callable[[], None] = lambda: None,
    on_layout: Callable[[Layout, Location], None] = lambda *_: None,
) -> ResolvedModel:
    """What `earlier` holds of the same objects is not read again. The callbacks mark the steps."""
    began = time.monotonic()
    while True:
        folder, listing = await list_model(store, request, earlier)
        on_listed()
        layout = await find_layout(store, request, folder, listing, earlier)
        on_layout(layout, folder)
        model = await resolve_layout(store, request, folder, listing, layout, earlier)
        # Each of these would show a mix of two saves, so then the files' ages do not matter.
        if DIGEST_LIST in model.plan.files or model.verifier.evidence.method or request.policy.is_pinned:
            return model
        async with explained(store, folder, listing, request.selection):
            if not (doubt := overwrite_under_way(model.plan, listing, store.now(), model.revisions[0])):
                return model
            if (waited := time.monotonic() - began) >= request.timeout:
                raise doubt.replace(f"{doubt.problem} Waited {waited:.0f} s.")
        note_retry(doubt, store.progress)
        await asyncio.sleep(min(request.timeout - waited, 1 + waited / 2, _LONGEST_PAUSE))


async def find_layout(
    store: Store, request: StageRequest, folder: Location, listing: Listing, earlier: StagedModel | None
) -> Layout:
    async with explained(store, folder, listing, request.selection):
        layout = choose_layout(listing, request.selection, request.role)
    if layout is None:
        raise await no_model(store, folder)
    return await skip_other_models(store, listing, layout, reader_of(request, earlier))


async def resolve_layout(
    store: Store,
    request: StageRequest,
    folder: Location,
    listing: Listing,
    layout: Layout,
    earlier: StagedModel | None,
) -> ResolvedModel:
    async with explained(store, folder, listing, request.selection):
        on_disk, verifier = reader_of(request, earlier), FileVerifier(store)
        if request.policy.verify:
            objects = layout.files | layout.candidates
            verifier = await FileVerifier.open(store, objects, request.policy.demands, on_disk)
        if layout.kind == "tokenizer" and (listed := verifier.evidence.listed):
            # What a model skips is not in its digest list, and its tokenizer has no need of it either.
            skipped = (p for p in layout.files.keys() - listed.keys() if "/" in p or p in _OF_ONE_SET)
            layout = layout.without(dict.fromkeys(skipped, "not part of the tokenizer"))
        trial = asyncio.create_task(are_shown_to_follow(store, layout.files, verifier, on_disk))
        try:
            plan, index = await read_plan(store, layout, on_disk, verifier)
            made_up = bool(request.connection) and are_made_up(plan.objects.values())
            dated = not await trial or made_up
        finally:
            await cancel(trial)
        if dated and earlier and not all(file.modified for file in earlier.manifest.files.values()):
            return await resolve_layout(store, request, folder, listing, layout, None)
        unfinished = unfinished_files(listing, request.selection)
        plan.warnings.extend(check_finished(plan, unfinished, indexed=bool(layout.index)))
        _check_size(plan, request.max_staged_size)
        sizes = {path: stored.size for path, stored in plan.objects.items()}
        # Hidden folders are not listed, so a file that the digest list has in one is not missed.
        found = {*listing.objects, *filter(tool_folder, verifier.evidence.listed or ())}
        digest = await in_thread(lambda: verifier.evidence.judge(sizes, plan.kind, request.selection, found))
    # A pin of the ETags alone still holds, unless it is known to mean nothing.
    versions = [{p: replace(s, etag=f"{s.etag}@{s.modified}") for p, s in plan.objects.items()}] * dated
    revisions = dict.fromkeys(
        revision_of({path: stored for path, stored in objects.items() if path not in added})
        for objects in versions + [plan.objects] * (not made_up)
        for added in ((), (DIGEST_LIST,), (SIGNATURE,), EVIDENCE_FILES)
    )
    ordered = sorted(revisions, key=lambda revision: not revision.startswith(request.policy.revision or ""))
    check_revision(ordered[0], request.policy.revision, folder)
    return ResolvedModel(
        request,
        store.connection,
        folder,
        listing,
        plan,
        index,
        tuple(ordered),
        digest,
        verifier,
        dated,
        earlier,
    )


async def check_files(store: Store, model: ResolvedModel, read: Read) -> list[str]:
    """The last step, once the small files have been read. Returns the warnings about them."""
    await confirm_unchanged(store, model)
    async with explained(store, model.folder, model.listing, model.request.selection):
        await model.verifier.finish(model.plan)
        warnings = await in_thread(lambda: check_small_files(model.plan, read))
    return warnings + await encoding_warnings(store, model.listing, model.plan, read)


async def confirm_unchanged(store: Store, model: ResolvedModel) -> None:
    """List again. Each read is tied to its object, but only this notices an upload in progress."""
    selection, skipped = model.request.selection, model.plan.skipped
    planned = model.plan.objects
    used = {folder for path in planned for folder in folders_of(path)}

    def skips_folder(folder: str) -> str | None:
        return None if folder in used else skipped.get(folder) or selection.skips_folder(folder)

    def matters(path: str) -> bool:
        return path in planned or not any(map(skips_folder, folders_of(path)))

    again = await list_tree(store, model.folder.prefix, skips_folder)
    before, after = (
        {(p, each.objects[p], each.objects[p].modified) for p in filter_listing(each, selection)[0]}
        for each in (model.listing, again)
    )
    if changed := sorted({path for path, *_ in before ^ after if matters(path)}):
        problem = f"{model.folder} changed while it was being read: {abbreviate(changed)}."
        raise source_changed(problem, str(model.folder))


def _check_size(plan: Plan, limit: int) -> None:
    checked = sum(bytes_to_check(plan, path) for path in plan.files)
    limits.check(checked, limits.MAX_CHECKED_BYTES, "bytes of JSON to check")
    if plan.staged_bytes > limit:
        largest = sorted(plan.files.items(), key=lambda item: -item[1].size)[:3]
        raise ModelstageError(
            Reason.LIMIT_EXCEEDED,
            f"Staging would take {format_size(plan.staged_bytes)}, and the limit is {format_size(limit)}. "
            f"The largest files are {', '.join(f'{p} ({format_size(s.size)})' for p, s in largest)}.",
            "--exclude what the model does not need, or raise --max-staged-size.",
        )
