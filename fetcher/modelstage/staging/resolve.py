"""From a request to exactly what the model consists of, and whether a staged one is still that."""

import asyncio
import io
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import starmap

from msgspec import UNSET, UnsetType

import modelstage
from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import limits
from modelstage.model.contents import check_not_placeholder
from modelstage.model.headers import LENGTH_BYTES, Header, header_length, parse_header, parse_index
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX, Layout, choose_layout
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, folders_of
from modelstage.model.plan import Plan, main_shards, make_plan, revision_of
from modelstage.model.skip_rules import filter_listing, tool_folder
from modelstage.model.small_files import Read, bytes_to_check, check_small_files
from modelstage.model.unfinished import check_finished, overwrite_under_way, unfinished_files
from modelstage.staged import Manifest, Shard, ShardRead, StagedFile, StagedModel, check_revision, shard_read
from modelstage.staging.causes import encoding_warnings, explained, no_model
from modelstage.staging.listing import list_model, list_tree, skip_other_models
from modelstage.staging.request import StageRequest, find_staged_file, reader_of
from modelstage.staging.verifier import FileVerifier, Sink
from modelstage.stores.interface import Store, source_changed
from modelstage.stores.location import Connection, Location
from modelstage.stores.retry import note_retry
from modelstage.system.sizes import KIB, format_size
from modelstage.system.tasks import cancel, gather_or_cancel, in_thread

_LONGEST_PAUSE = 10.0
_OF_ONE_SET = (HF_INDEX, MISTRAL_INDEX, "params.json")
_HARMLESS_IN_A_LEFTOVER = (Reason.SHARD_CORRUPT, Reason.PLACEHOLDER_FILE, Reason.ACCESS_DENIED)


@dataclass(frozen=True)
class ResolvedModel:
    """One revision, judged from its listing, index and headers. Its other files have not been read."""

    request: StageRequest
    connection: Connection | None
    folder: Location
    listing: Listing
    plan: Plan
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
        layout = await _find_layout(store, request, folder, listing, earlier)
        on_layout(layout, folder)
        model = await _resolve_layout(store, request, folder, listing, layout, earlier)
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


async def _find_layout(
    store: Store, request: StageRequest, folder: Location, listing: Listing, earlier: StagedModel | None
) -> Layout:
    async with explained(store, folder, listing, request.selection):
        layout = choose_layout(listing, request.selection, request.role)
    if layout is None:
        raise await no_model(store, folder)
    return await skip_other_models(store, listing, layout, reader_of(request, earlier))


async def _resolve_layout(
    store: Store,
    request: StageRequest,
    folder: Location,
    listing: Listing,
    layout: Layout,
    earlier: StagedModel | None,
) -> ResolvedModel:
    async with explained(store, folder, listing, request.selection):
        on_disk = reader_of(request, earlier)
        verifier = FileVerifier(store, on_disk)
        if request.policy.verify:
            objects = layout.files | layout.candidates
            verifier = await FileVerifier.open(store, objects, request.policy.demands, on_disk)
        if layout.kind == "tokenizer" and (listed := verifier.evidence.listed):
            # What a model skips is not in its digest list, and its tokenizer has no need of it either.
            skipped = (p for p in layout.files.keys() - listed.keys() if "/" in p or p in _OF_ONE_SET)
            layout = layout.without(dict.fromkeys(skipped, "not part of the tokenizer"))
        trial = asyncio.create_task(verifier.etags_follow_content(layout.files))
        try:
            plan = await _read_plan(layout, verifier)
            made_up = bool(request.connection) and _has_made_up_etags(plan)
            dated = not await trial or made_up
        finally:
            await cancel(trial)
        if dated and earlier and not all(file.modified for file in earlier.manifest.files.values()):
            # It was staged by the ETags alone, so nothing of it can be reused.
            return await _resolve_layout(store, request, folder, listing, layout, None)
        unfinished = unfinished_files(listing, request.selection)
        plan.warnings.extend(check_finished(plan, unfinished, indexed=bool(layout.index)))
        _check_size(plan, request.max_staged_size)
        sizes = {path: stored.size for path, stored in plan.objects.items()}
        # Hidden folders are not listed, so a file that the digest list has in one is not missed.
        found = {*listing.objects, *filter(tool_folder, verifier.evidence.listed or ())}
        digest = await in_thread(lambda: verifier.evidence.judge(sizes, plan.kind, request.selection, found))
    versions = [] if made_up else [plan.objects]  # A pin of the ETags alone holds, unless it means nothing.
    if dated:
        versions.insert(0, {p: replace(s, etag=f"{s.etag}@{s.modified}") for p, s in plan.objects.items()})
    revisions = dict.fromkeys(
        revision_of({path: stored for path, stored in objects.items() if path not in added})
        for objects in versions
        for added in ((), (DIGEST_LIST,), (SIGNATURE,), EVIDENCE_FILES)
    )
    ordered = sorted(revisions, key=lambda revision: not revision.startswith(request.policy.revision or ""))
    check_revision(ordered[0], request.policy.revision, folder)
    return ResolvedModel(
        request, store.connection, folder, listing, plan, tuple(ordered), digest, verifier, dated, earlier
    )


def _has_made_up_etags(plan: Plan) -> bool:
    """Whether the listing alone proves it: they are all zeros, or one is on objects of different sizes."""
    sizes: dict[str, int] = {}
    return any(
        sizes.setdefault(each.etag, each.size) != each.size or re.fullmatch(r"0+(-\d+)?", each.etag)
        for each in plan.objects.values()
        if each.size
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


async def check_without_staging(store: Store, model: ResolvedModel) -> list[str]:
    """`check_files` for a command that stages nothing. It keeps only the start of each file."""
    plan = model.plan
    starts: dict[str, bytes] = {}
    header_bytes = 0

    async def read_start(path: str) -> None:
        nonlocal header_bytes
        stored, count, kept = plan.files[path], bytes_to_check(plan, path), io.BytesIO()

        def start() -> Sink:
            kept.seek(0)
            return lambda chunk: kept.write(chunk[: count - kept.tell()])

        if model.request.policy.verify:
            await model.verifier.copy(path, stored, start)
        else:
            await store.copy(stored, kept.write, 0, count)
        starts[path] = kept.getvalue()
        if path.endswith(".safetensors"):
            length = header_length(starts[path], stored.size, path)
            header_bytes += length
            limits.check(header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in auxiliary weights")
            starts[path] += await store.read(stored, len(starts[path]), length)

    async with explained(store, model.folder, model.listing, model.request.selection):
        await gather_or_cancel(map(read_start, plan.files))
    return await check_files(store, model, lambda path, count: starts[path][:count])


async def _read_plan(layout: Layout, verifier: FileVerifier) -> Plan:
    """Reads the index and the shards' headers, within the limits."""
    limits.check(len(layout.files) + len(layout.candidates), limits.MAX_FILES, "files in the model")
    if layout.kind in ("adapter", "tokenizer"):
        return Plan(layout.kind, layout.files, {}, layout.skipped, [])
    reader = _Reader(layout, verifier)
    await gather_or_cancel([reader.read_index(), *starmap(reader.read_header, layout.candidates.items())])
    return await in_thread(lambda: make_plan(layout, reader.weight_map, reader.headers))


class _Reader:
    """Counts each header before it is read. It parses one thing at a time."""

    def __init__(self, layout: Layout, verifier: FileVerifier) -> None:
        self.headers: dict[str, Header | ModelstageError] = {}
        self.weight_map: dict[str, str] | None = None
        self._turn = asyncio.Lock()
        self._layout = layout
        self._verifier = verifier
        self._sizes: dict[str, int] = {}
        self._header_bytes = self._tensors = 0

    async def read_index(self) -> None:
        if not (path := self._layout.index):
            return
        stored = self._layout.files[path]
        limits.check(stored.size, limits.MAX_INDEX_BYTES, f"bytes in {path}")
        data = await self._verifier.read(path, stored)
        check_not_placeholder(data[:KIB], path)
        self.weight_map = parse_index(data, path)
        main = main_shards(self._layout, self.weight_map)
        await gather_or_cancel(self.read_header(p, main[p]) for p in main if p not in self._layout.candidates)

    async def read_header(self, path: str, stored: StoredObject) -> None:
        try:
            raw = await self._verifier.header(path, stored, lambda size: self._count(path, size))
            async with self._turn:  # Other reads and the routes go on between two headers.
                await asyncio.sleep(0)
                self.headers[path] = self._parse(raw, path, stored)
        except ModelstageError as error:
            if error.reason not in _HARMLESS_IN_A_LEFTOVER:
                raise
            self.headers[path] = error.replace()  # A copy, since its traceback holds all that was parsed.

    def _count(self, path: str, size: int) -> int:
        """A header that is read again is not counted again."""
        self._header_bytes += size - self._sizes.get(path, 0)
        self._sizes[path] = size
        limits.check(self._header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in all shards")
        return size

    def _parse(self, raw: bytes, path: str, stored: StoredObject) -> Header:
        self._count(path, LENGTH_BYTES + limits.text_size(raw[LENGTH_BYTES:]))
        tensors = parse_header(raw, stored.size, path)
        self._tensors += len(tensors)
        limits.check(self._tensors, limits.MAX_TENSORS, "tensors in all shards")
        return Header.of(raw, tensors)


class Change(Enum):
    """How the store differs from what was staged."""

    SNAPSHOT = auto()
    """The same objects under other keys, as when a Hub cache's `main` names another snapshot."""
    OBJECTS = auto()
    """The same model in other objects: its evidence was replaced, or its files were uploaded again."""
    MODEL = auto()


async def find_change(store: Store, request: StageRequest, staged: StagedModel) -> Change | None:
    """From one listing, and without parsing a header where nothing has changed."""
    manifest = staged.manifest
    try:
        folder, listing = await list_model(store, request, staged)
    except ModelstageError as error:
        if error.reason is not Reason.ACCESS_DENIED:  # Streaming needs no listing, so a role may lack it.
            raise
        return None
    layout = await _find_layout(store, request, folder, listing, staged)
    objects = layout.files | layout.candidates
    same = {p for p, stored in listing.objects.items() if find_staged_file(request, staged, p, stored)}
    if objects.keys() != manifest.files.keys() or manifest.files.keys() - same:
        model = await _resolve_layout(store, request, folder, listing, layout, staged)
        # New evidence can wait for the next pod, and so can files that are staged but no longer wanted.
        wanted = (p for p in manifest.files if model.plan.skipped.keys().isdisjoint((p, *folders_of(p))))
        changed = {*wanted, *(model.plan.objects.keys() - EVIDENCE_FILES)} - same
        if changed - {*EVIDENCE_FILES} and not (staged.digest and staged.digest == model.digest):
            return Change.MODEL
        if changed - listing.objects.keys():  # Evidence that is gone must not leave the weights unverified.
            return Change.MODEL
        if changed:
            return Change.OBJECTS
    moved = any(shard.key != folder.prefix + path for path, shard in manifest.shards.items())
    return Change.SNAPSHOT if moved else None
