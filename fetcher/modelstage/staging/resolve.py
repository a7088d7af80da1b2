"""Asks the store for what the planner needs. `fetch`, `check` and `serve` all judge a model here."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.manifest import Manifest, Shard, StagedFile, check_revision
from modelstage.model import limits
from modelstage.model.contents import check_not_placeholder
from modelstage.model.headers import LENGTH_BYTES, header_length, parse_header
from modelstage.model.layout import Layout, choose_layout
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.plan import Header, Plan, main_shards, make_plan, parse_index
from modelstage.model.skip_rules import Selection, filter_listing
from modelstage.model.small_files import bytes_to_check
from modelstage.options import Options
from modelstage.staged import StagedModel, read_intact
from modelstage.staging.listing import list_tree, locate, no_model
from modelstage.stores import kserve
from modelstage.stores.s3.diagnosis import SOURCE_CHANGED_REMEDY
from modelstage.stores.s3.store import Store
from modelstage.stores.s3.uri import Location
from modelstage.system.sizes import KIB, format_size
from modelstage.system.tasks import gather_or_cancel, in_thread

_FIRST_READ = 64 * KIB  # Most headers fit, which saves a round trip.
_HARMLESS_IN_A_LEFTOVER = (Reason.SHARD_CORRUPT, Reason.PLACEHOLDER_FILE, Reason.ACCESS_DENIED)


@dataclass(frozen=True, kw_only=True)
class StageRequest:
    """What to stage."""

    source: Location
    selection: Selection
    max_staged_size: int
    expect_revision: str | None
    tokenizer: bool = False

    @classmethod
    def of(cls, source: Location, options: Options, *, pinned: bool = True) -> "StageRequest":
        """`pinned` is for the main model, the only one that --expect-revision speaks of."""
        selection = Selection(
            include=options.include,
            exclude=options.exclude + kserve.patterns("STORAGE_IGNORE_PATTERNS"),
            only=kserve.patterns("STORAGE_ALLOW_PATTERNS"),
            weights=options.weights,
            ignore_index=options.ignore_index,
        )
        return cls(
            source=source,
            selection=selection,
            max_staged_size=options.max_staged_size,
            expect_revision=options.expect_revision if pinned else None,
        )

    def is_met_by(self, manifest: Manifest) -> bool:
        same = (manifest.source, manifest.selection) == (str(self.source), self.selection)
        return same and manifest.revision.startswith(self.expect_revision or "")


class Survey:
    """Call `list`, `choose`, `plan` and, once the files are read, `confirm`."""

    def __init__(self, store: Store, request: StageRequest, known: StagedModel | None = None) -> None:
        self._store = store
        self._request = request
        self._known = known
        self._header_bytes = 0
        self._tensors = 0
        self.index_data: dict[str, bytes] = {}

    async def list(self) -> None:
        self.folder, page = await locate(self._store, self._request.source)
        self._listing = await list_tree(
            self._store, self.folder.prefix, self._request.selection.skips_folder, page
        )

    async def choose(self) -> Layout:
        with self.in_context():
            layout = choose_layout(self._listing, self._request.selection, tokenizer=self._request.tokenizer)
        if layout is None:
            raise await no_model(self._store, self.folder)
        self._layout = layout
        return layout

    async def plan(self) -> Plan:
        layout = self._layout
        headers: dict[str, Header | ModelstageError] = {}
        weight_map = None

        async def read_header(path: str, stored: StoredObject) -> None:
            try:
                headers[path] = await self._header(path, stored)
            except ModelstageError as error:
                if error.reason not in _HARMLESS_IN_A_LEFTOVER:
                    raise
                headers[path] = error

        async def read_index() -> None:
            nonlocal weight_map
            if layout.index:
                weight_map = await self._index(layout.index, layout.files[layout.index])
                nested = main_shards(layout, weight_map).items()
                await gather_or_cancel(
                    read_header(*item) for item in nested if item[0] not in layout.candidates
                )

        with self.in_context():
            await gather_or_cancel(
                [read_index(), *(read_header(*item) for item in layout.candidates.items())]
            )
            if layout.kind in ("adapter", "tokenizer"):
                plan = Plan(layout.kind, layout.files, {}, layout.skipped, [])
            else:
                plan = await in_thread(lambda: make_plan(layout, weight_map, headers))
            self._check_budget(plan)
        check_revision(plan.revision, self._request.expect_revision, self.folder)
        return plan

    async def confirm(self) -> None:
        """List again. If-Match ties each read to its object, but only this notices an upload in progress."""
        selection = self._request.selection
        listing = await list_tree(self._store, self.folder.prefix, selection.skips_folder)
        before, after = (_kept(each, selection) for each in (self._listing, listing))
        if changed := sorted({path for path, _ in before.items() ^ after.items()}):
            raise ModelstageError(
                Reason.SOURCE_CHANGED,
                f"{self.folder} changed while it was being read: {abbreviate(changed)}.",
                SOURCE_CHANGED_REMEDY,
            )

    def manifest(self, plan: Plan, files: dict[str, StagedFile]) -> Manifest:
        return Manifest(
            source=str(self._request.source),
            name=self.folder.name,
            kind=plan.kind,
            revision=plan.revision,
            bucket=self._store.bucket,
            connection=self._store.connection,
            selection=self._request.selection,
            files=dict(sorted(files.items())),
            shards={
                path: Shard(
                    key=s.stored.key, size=s.stored.size, etag=s.stored.etag, skip=s.skip, side=s.side
                )
                for path, s in plan.shards.items()
            },
        )

    def already_staged(self, path: str, stored: StoredObject) -> StagedFile | None:
        """The earlier run's record of this very object. Its file may since have been damaged."""
        if self._known is None:
            return None
        manifest = self._known.manifest
        place = str(self._request.source), self._store.connection.endpoint
        if (manifest.source, manifest.connection.endpoint) != place:
            return None  # Not every store's ETags depend on the content alone.
        staged = manifest.files.get(path)
        origin = manifest.shards.get(path) or staged
        return staged if origin and (origin.etag, origin.size) == (stored.etag, stored.size) else None

    @contextlib.contextmanager
    def in_context(self) -> Iterator[None]:
        """The planner knows only relative paths. Say where they are."""
        try:
            yield
        except ModelstageError as error:
            if self._store.connection.url in error.problem:
                raise
            where = f"In {self.folder} at {self._store.connection.url}:"
            raise ModelstageError(error.reason, f"{where} {error.problem}", error.remedy) from None

    def _staged_bytes(self, path: str, stored: StoredObject) -> bytes | None:
        staged = self.already_staged(path, stored)
        return read_intact(self._known.path / path, staged) if staged and self._known else None

    async def _index(self, path: str, stored: StoredObject) -> dict[str, str]:
        limits.check(stored.size, limits.MAX_INDEX_BYTES, f"bytes in {path}")
        data = self._staged_bytes(path, stored) or await self._store.read(stored)
        check_not_placeholder(data[:KIB], path)
        self.index_data[path] = data
        return await in_thread(lambda: parse_index(data, path))

    async def _header(self, path: str, stored: StoredObject) -> Header:
        if raw := self._staged_bytes(path, stored):
            await self._store.probe(stored)  # Permissions can change while the object does not.
        else:
            # Never the whole object, so that a store which ignores Range is always found out.
            first = min(_FIRST_READ, stored.size - 1) if stored.size > LENGTH_BYTES else stored.size
            raw = await self._store.read(stored, 0, first)
        length = header_length(raw, stored.size, path)
        self._header_bytes += length
        limits.check(self._header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in all shards")
        raw = raw[:length] + await self._store.read(stored, len(raw), length)
        header = Header.of(raw, parse_header(raw, stored.size, path))
        self._tensors += len(header.names)
        limits.check(self._tensors, limits.MAX_TENSORS, "tensors in all shards")
        return header

    def _check_budget(self, plan: Plan) -> None:
        reviewed = sum(bytes_to_check(plan, path) for path in plan.files)
        limits.check(reviewed, limits.MAX_CHECKED_BYTES, "bytes of JSON to check")
        if plan.staged_bytes > self._request.max_staged_size:
            largest = sorted(plan.files.items(), key=lambda item: -item[1].size)[:3]
            raise ModelstageError(
                Reason.LIMIT_EXCEEDED,
                f"Staging would take {format_size(plan.staged_bytes)}, and the limit is "
                f"{format_size(self._request.max_staged_size)}. The largest files are "
                f"{', '.join(f'{path} ({format_size(stored.size)})' for path, stored in largest)}.",
                "--exclude what the model does not need, or raise --max-staged-size.",
            )


def _kept(listing: Listing, selection: Selection) -> dict[str, StoredObject]:
    return {path: listing.objects[path] for path in filter_listing(listing, selection)[0]}
