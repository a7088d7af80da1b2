"""From a request to exactly what the model consists of. Every command judges a model here."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.manifest import BUCKET_FORMAT, FOLDER_FORMAT, Manifest, Shard, StagedFile, check_revision
from modelstage.model import limits
from modelstage.model.layout import Layout, choose_layout
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import MANIFEST_NAME
from modelstage.model.plan import Plan
from modelstage.model.skip_rules import filter_listing
from modelstage.model.small_files import bytes_to_check
from modelstage.staged import ShardRead, StagedModel, read_intact, shard_read
from modelstage.staging.headers import read_plan
from modelstage.staging.listing import list_model, list_tree
from modelstage.staging.request import StageRequest
from modelstage.staging.reuse import find_staged_file
from modelstage.staging.suggestions import no_model
from modelstage.stores.connection import Connection
from modelstage.stores.interface import Store, source_changed
from modelstage.stores.location import Location
from modelstage.system.sizes import format_size
from modelstage.system.tasks import gather_or_cancel


@dataclass(frozen=True)
class ResolvedModel:
    """One revision, judged from its listing, index and headers. Its other files have not been read."""

    request: StageRequest
    connection: Connection | None
    folder: Location
    listing: Listing
    plan: Plan
    index: dict[str, bytes]

    def manifest(self, files: dict[str, StagedFile]) -> Manifest:
        return Manifest(
            format=BUCKET_FORMAT if self.connection else FOLDER_FORMAT,
            source=str(self.request.source),
            name=self.folder.name,
            kind=self.plan.kind,
            revision=self.plan.revision,
            bucket=self.folder.bucket,
            connection=self.connection,
            selection=self.request.selection,
            files=dict(sorted(files.items())),
            shards={
                path: Shard(
                    key=s.stored.key, size=s.stored.size, etag=s.stored.etag, skip=s.skip, side=s.side
                )
                for path, s in self.plan.shards.items()
            },
        )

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
    folder, listing = await list_model(store, request)
    on_listed()
    layout = await _layout(store, request, folder, listing)
    on_layout(layout, folder)

    def on_disk(path: str, stored: StoredObject) -> bytes | None:
        staged = find_staged_file(request, earlier, path, stored)
        return read_intact(earlier.path / path, staged) if staged and earlier else None

    with errors_in_folder(store, folder):
        try:
            plan, index = await read_plan(store, layout, on_disk)
        except ModelstageError as error:
            if error.reason is Reason.SHARD_CORRUPT and MANIFEST_NAME in listing.objects:
                raise error.replace(
                    remedy="This is a staged directory, with only headers. Name its source."
                ) from None
            raise
        _check_size(plan, request.max_staged_size)
    check_revision(plan.revision, request.expect_revision, folder)
    return ResolvedModel(request, store.connection, folder, listing, plan, index)


async def confirm_unchanged(store: Store, model: ResolvedModel) -> None:
    """List again. Each read is tied to its object, but only this notices an upload in progress."""
    selection = model.request.selection
    again = await list_tree(store, model.folder.prefix, selection.skips_folder)
    before, after = (
        {(p, each.objects[p]) for p in filter_listing(each, selection)[0]} for each in (model.listing, again)
    )
    if changed := sorted({path for path, _ in before ^ after}):
        problem = f"{model.folder} changed while it was being read: {abbreviate(changed)}."
        raise source_changed(problem, str(model.folder))


async def current_revision(store: Store, request: StageRequest, staged: StagedModel) -> str:
    """What the store holds now, found without parsing a header where nothing has changed."""
    try:
        folder, listing = await list_model(store, request)
    except ModelstageError as error:
        if error.reason is not Reason.ACCESS_DENIED:  # Streaming needs no listing, so a role may lack it.
            raise
    else:
        layout = await _layout(store, request, folder, listing)
        objects = layout.files | layout.candidates
        same = all(find_staged_file(request, staged, *item) for item in objects.items())
        if not same or objects.keys() != staged.manifest.files.keys():
            return (await resolve_model(store, request, staged)).plan.revision
    await gather_or_cancel(store.probe(shard.stored) for shard in staged.manifest.shards.values())
    return staged.revision


@contextlib.contextmanager
def errors_in_folder(store: Store, folder: Location) -> Iterator[None]:
    """The planner knows only relative paths. Say where they are."""
    try:
        yield
    except ModelstageError as error:
        if "uri" in error.facts:
            raise
        where = store.describe(folder.prefix.removesuffix("/"))
        raise error.replace(f"In {where}: {error.problem}", uri=str(folder)) from None


async def _layout(store: Store, request: StageRequest, folder: Location, listing: Listing) -> Layout:
    with errors_in_folder(store, folder):
        layout = choose_layout(listing, request.selection, tokenizer=request.tokenizer)
    if layout is None:
        raise await no_model(store, folder)
    return layout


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
