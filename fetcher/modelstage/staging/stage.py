"""Stages and proves one model, from its store or, in an outage, from the node cache."""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import shutil
from pathlib import Path

from msgspec import UNSET

import modelstage
from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.pieces import outage
from modelstage.pieces.cache import NodeCache
from modelstage.policy import Policy, own_connection
from modelstage.proof import Proof, failed_check, prove, refuse_foreign_files, report_small_files
from modelstage.staged import FORMAT, Manifest, StagedFile, StagedModel, is_intact
from modelstage.staging.destination import Destination, locked_destination, refuse_inside
from modelstage.staging.request import StageRequest, find_staged_file
from modelstage.staging.resolve import ResolvedModel, check_files, resolve_model
from modelstage.staging.verifier import FileVerifier, Sink
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.stores.retry import call_with_deadline, note_retry, stall_window
from modelstage.system.files import add_permissions
from modelstage.system.resources import free_descriptors
from modelstage.system.tasks import cancel, gather_or_cancel, in_thread

_ATTEMPTS = 3  # A bucket that changes under each of these is being uploaded to.
_OPEN_FILES = 32
_DESCRIPTORS_PER_FILE = 8  # Itself and its connection. The rest are for sources that are staged beside it.


async def obtain(request: StageRequest, dest: Path, progress: Progress, *, fetched: bool = False) -> Proof:
    """Nothing loads a model by another way. If it is `fetched`, somebody else has staged `dest`."""
    staging = in_thread(lambda: StagedModel.open(dest)) if fetched else stage_model(request, dest, progress)
    return await accept(await staging, request.policy, progress)


async def accept(staged: StagedModel, policy: Policy, progress: Progress) -> Proof:
    """Before vLLM reads the directory, since that may run the model's code."""
    proof = await in_thread(lambda: prove(staged, policy))
    report_small_files(proof.staged.manifest, proof, progress)
    return proof


async def stage_model(request: StageRequest, dest: Path, progress: Progress) -> StagedModel:
    if folder := request.source.path:
        await call_with_deadline(
            lambda: refuse_inside(folder, dest, progress.state_dir), request.source, request.timeout
        )
    async with locked_destination(dest) as destination, request.open_store(progress) as store:
        if request.node_cache:
            return await _stage_with_cache(store, request, destination)
        return await _stage_from_store(store, request, destination)


async def _stage_with_cache(store: Store, request: StageRequest, destination: Destination) -> StagedModel:
    async def from_cache(cause: str) -> StagedModel | None:
        if staged := await in_thread(lambda: stage_from_cache(request, destination)):
            outage.report_outage(staged.manifest.source, cause, store.progress)
            _log_staged(staged, from_node_cache=True)
        return staged

    store.progress.enter("listing")
    # It goes on while the cache is asked, so a start that must wait for the store waits --timeout in all.
    answer = asyncio.create_task(store.list_page(request.source.spellings()[0].prefix))
    try:
        cause = await outage.outage_cause(asyncio.shield(answer), store)
        if cause and (staged := await from_cache(cause)):
            return staged
        await answer
    finally:
        await cancel(answer)
    try:
        staged = await _stage_from_store(store, request, destination)
    except ModelstageError as error:  # The outage may have begun since.
        if outage.is_outage(error, store) and (staged := await from_cache(error.problem)):
            return staged
        raise
    await in_thread(lambda: keep_in_cache(request, staged))
    return staged


async def _stage_from_store(store: Store, request: StageRequest, destination: Destination) -> StagedModel:
    for attempt in range(1, _ATTEMPTS):
        try:
            return await _stage(store, request, destination)
        except ModelstageError as error:
            if error.reason is not Reason.SOURCE_CHANGED:
                raise
            note_retry(error, store.progress)
            await asyncio.sleep(attempt / 2)
    return await _stage(store, request, destination)


async def _stage(store: Store, request: StageRequest, destination: Destination) -> StagedModel:
    def on_listed() -> None:
        _log_connection(store)
        store.progress.enter("validating")

    store.progress.enter("listing")
    model = await resolve_model(store, request, destination.previous, on_listed=on_listed)
    store.progress.enter("staging")

    plan, verifier = model.plan, model.verifier
    if folder := request.source.path:  # It may lie within the destination.
        written = {(destination.path / path).parent for path in plan.objects}
        await call_with_deadline(lambda: refuse_inside(folder, *written), request.source, request.timeout)
    in_hand = verifier.contents | {path: s.header.raw for path, s in plan.shards.items()}
    files = await in_thread(lambda: _reusable(model, in_hand, destination))
    wanted = {path: stored for path, stored in plan.objects.items() if path not in files}
    incoming = {path: destination.scratch / str(number) for number, path in enumerate(wanted)}
    if wanted:
        destination.reserve(sum(len(in_hand[p]) if p in in_hand else s.size for p, s in wanted.items()))
    slots = asyncio.Semaphore(max(1, min(_OPEN_FILES, free_descriptors() // _DESCRIPTORS_PER_FILE)))

    async def receive(path: str) -> None:
        async with slots:
            files[path] = await _receive(verifier, path, wanted[path], in_hand.get(path), incoming[path])

    def read(path: str, count: int) -> bytes:
        with incoming.get(path, destination.path / path).open("rb") as file:
            return file.read(count)

    await gather_or_cancel(map(receive, wanted))
    warnings = plan.warnings + await check_files(store, model, read)
    for path, file in files.items():
        # An earlier run's copy has been held to the list or the signature again.
        method = None if path in plan.shards else verifier.evidence.method_of(path)
        method = verifier.methods.get(path, method)
        files[path] = dataclasses.replace(
            file, header_only=path in plan.shards or UNSET, verified_by=method or UNSET
        )
    staged = _publish(destination, model.manifest(files), incoming)
    by_reason: dict[str, list[str]] = {}
    for path, why in plan.skipped.items():
        by_reason.setdefault(why, []).append(path)
    for why, paths in by_reason.items():
        log.info("skipped", why=why, count=len(paths), paths=paths[:50])
    for warning in warnings:
        log.warning("model_warning", message=warning)
    _log_staged(staged, written=len(incoming))
    return staged


def _publish(destination: Destination, manifest: Manifest, incoming: dict[str, Path]) -> StagedModel:
    staged = StagedModel(destination.path, destination.publish(manifest, incoming))
    if manifest.demands:  # The server would refuse any foreign file, and it is better to hear that now.
        refuse_foreign_files(staged)
    return staged


def _reusable(
    model: ResolvedModel, in_hand: dict[str, bytes], destination: Destination
) -> dict[str, StagedFile]:
    found, verifier = {}, model.verifier
    for path, stored in model.plan.objects.items():
        staged, place = find_staged_file(model.request, model.earlier, path, stored), destination.path / path
        if not (staged and is_intact(place, staged)):
            continue
        if path in in_hand:
            sound = staged.sha256 == hashlib.sha256(in_hand[path]).hexdigest()
        elif verifier.evidence.method_of(path):
            sound = not failed_check(place, staged, verifier.evidence.file_checks(path, stored.size))
        else:
            proved = bool(staged.verified_by) or not model.request.policy.demands
            sound = proved and staged.size == stored.size
        if sound:
            found[path] = staged
            if staged.verified_by and not verifier.evidence.method_of(path):
                verifier.methods.setdefault(path, staged.verified_by)
    return found


async def _receive(
    verifier: FileVerifier, path: str, stored: StoredObject, in_hand: bytes | None, target: Path
) -> StagedFile:
    digest = hashlib.sha256()
    with target.open("wb") as file:

        def sink(chunk: bytes) -> None:
            digest.update(chunk)
            file.write(chunk)

        def start() -> Sink:
            nonlocal digest
            digest = hashlib.sha256()
            file.seek(0)
            return sink

        if in_hand is None:
            await verifier.copy(path, stored, start)
        else:
            sink(in_hand)
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())
        size = file.tell()
    add_permissions(target)
    return StagedFile(size=size, sha256=digest.hexdigest(), etag=stored.etag)


def _log_staged(staged: StagedModel, **more: object) -> None:
    manifest = staged.manifest
    log.info(
        "staged",
        source=manifest.source,
        dest=staged.path,
        revision=manifest.revision,
        digest=manifest.digest,
        signer=manifest.signer,
        kind=manifest.kind,
        files=len(manifest.files) - len(manifest.shards),
        shards=len(manifest.shards),
        **more,
    )


def _log_connection(store: Store) -> None:
    if not (connection := store.connection):
        return
    log.info(
        "connected",
        endpoint=connection.url,
        region=connection.region,
        addressing=connection.addressing,
        credentials=store.credential_source or "anonymous",
        private_certificates=connection.ca.count("BEGIN"),
    )


def open_cache(request: StageRequest) -> contextlib.closing[NodeCache]:
    assert request.node_cache
    cache = NodeCache(request.node_cache, request.node_cache_size, stall_window(request.timeout))
    return contextlib.closing(cache)


def keep_in_cache(request: StageRequest, staged: StagedModel) -> None:
    """Call it when the store has just confirmed this revision. A failure never costs the start."""
    if request.node_cache:
        with open_cache(request) as cache:
            try:
                outage.keep_copy(cache, staged)
            except OSError as error:
                cache.stop_writing(error)


def stage_from_cache(request: StageRequest, destination: Destination) -> StagedModel | None:
    """None unless it is known which revision is meant, and the cache has all of that.

    A copy is proved like a directory that somebody else has staged. It cannot choose the store or demands.
    """
    earlier = destination.previous
    if earlier and not request.asks_for(earlier.manifest):
        earlier = None
    if not (earlier or request.policy.is_pinned or request.follows_main):
        why = "the model is not pinned, and has not been staged here before"
        log.warning("waiting_for_store", source=request.source, why=why)
        return None
    why = "the node cache does not have this revision"
    with open_cache(request) as cache:
        if earlier and earlier.manifest.demands == request.policy.demands:
            try:
                return _checked(cache, request, StagedModel.holding(earlier.path, earlier.manifest))
            except ModelstageError as error:
                why = error.problem
        if earlier and not request.policy.is_pinned:
            request = dataclasses.replace(request, policy=request.policy.pinned_to(earlier.revision))
        assert request.connection
        origin = outage.origin_of(str(request.source), request.connection, request.selection, request.role)
        for entry in outage.find_copies(cache, origin)[: None if request.policy.is_pinned else 1]:
            folder = destination.scratch / "cached"
            shutil.rmtree(folder, ignore_errors=True)
            try:
                copy = _unpack(cache, entry, request, folder)
            except (ModelstageError, OSError) as error:
                why = error.problem if isinstance(error, ModelstageError) else str(error)
                continue
            if copy:
                return _publish(destination, copy.manifest, {p: folder / p for p in copy.manifest.files})
    log.warning("waiting_for_store", source=request.source, why=why)
    return None


def _unpack(cache: NodeCache, entry: str, request: StageRequest, folder: Path) -> StagedModel | None:
    """None if it is another revision."""
    found = outage.unpack_manifest(cache, entry, folder)
    if not request.asks_for(found):
        return None
    cache.hold([entry])
    assert request.connection
    assert found.connection
    if sum(abs(file.size) for file in found.files.values()) > request.max_staged_size:
        raise ModelstageError(Reason.LIMIT_EXCEEDED, "its files are larger than --max-staged-size", "")
    manifest = dataclasses.replace(
        found,
        format=FORMAT,
        release=modelstage.__version__,
        connection=own_connection(request.connection, found.connection),
        demands=request.policy.demands,
        signer=None,
    )
    outage.unpack_files(cache, entry, manifest, folder)
    return _checked(cache, request, StagedModel.holding(folder, manifest))


def _checked(cache: NodeCache, request: StageRequest, staged: StagedModel) -> StagedModel:
    proof = prove(staged, request.policy)
    staged = proof.staged
    if request.policy.demands and staged.manifest.shards and not proof.evidence.method:
        why = "verification is required, and only the store has this model's checksums"
        raise ModelstageError(Reason.EVIDENCE_MISSING, why, "")
    if missing := outage.missing_bytes(cache, proof, request.stages):
        raise ModelstageError(Reason.NOT_STAGED, f"the node cache lacks {missing} bytes of its weights", "")
    return staged
