"""Stages one model: survey the bucket, download what is new, review it, publish."""

import asyncio
import hashlib
import os
from collections import defaultdict
from pathlib import Path

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.manifest import StagedFile
from modelstage.model.listing import StoredObject
from modelstage.model.plan import Plan
from modelstage.model.small_files import check_small_files
from modelstage.staged import StagedModel, is_intact
from modelstage.staging.destination import Destination, locked_destination
from modelstage.staging.resolve import StageRequest, Survey
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.retry import note_retry
from modelstage.stores.s3.store import Store
from modelstage.system.files import add_permissions
from modelstage.system.tasks import gather_or_cancel, in_thread

_ATTEMPTS = 3  # A bucket that changes under each of these is being uploaded to.
_OPEN_FILES = 32


async def stage_model(
    request: StageRequest, dest: Path, connection: Connection, timeout: float, progress: Progress
) -> StagedModel:
    async with (
        locked_destination(dest) as destination,
        Store(connection, request.source.bucket, timeout, progress) as store,
    ):
        for attempt in range(1, _ATTEMPTS):
            try:
                return await _stage(store, request, destination)
            except ModelstageError as error:
                if error.reason is not Reason.SOURCE_CHANGED:
                    raise
                note_retry(error, progress)
                await asyncio.sleep(attempt / 2)
        return await _stage(store, request, destination)


async def _stage(store: Store, request: StageRequest, destination: Destination) -> StagedModel:
    survey = Survey(store, request, destination.previous)
    store.progress.enter("listing")
    await survey.list()
    _log_connection(store)
    store.progress.enter("validating")
    await survey.choose()
    plan = await survey.plan()
    store.progress.enter("staging")

    files = await in_thread(lambda: _reusable(survey, plan, destination))
    in_hand = survey.index_data | {path: shard.header.raw for path, shard in plan.shards.items()}
    wanted = {path: stored for path, stored in plan.objects.items() if path not in files}
    incoming = {path: destination.scratch / str(number) for number, path in enumerate(wanted)}
    if wanted:
        destination.reserve(sum(len(in_hand[p]) if p in in_hand else s.size for p, s in wanted.items()))
    slots = asyncio.Semaphore(_OPEN_FILES)

    async def receive(path: str) -> None:
        async with slots:
            files[path] = await _receive(store, wanted[path], in_hand.get(path), incoming[path])

    def read(path: str, count: int) -> bytes:
        with incoming.get(path, destination.path / path).open("rb") as file:
            return file.read(count)

    await gather_or_cancel(map(receive, wanted))
    await survey.confirm()
    with survey.in_context():
        warnings = plan.warnings + await in_thread(lambda: check_small_files(plan, read))
    manifest = destination.publish(survey.manifest(plan, files), incoming)

    if foreign_files := destination.foreign_files(manifest):
        warnings.append(f"{destination.path} also holds {abbreviate(foreign_files)}, which vLLM may read.")
    _log_choices(plan, warnings)
    log.info(
        "staged",
        source=manifest.source,
        dest=destination.path,
        revision=manifest.revision,
        kind=manifest.kind,
        files=len(plan.files),
        shards=len(plan.shards),
        written=len(incoming),
    )
    return StagedModel(destination.path, manifest)


def _reusable(survey: Survey, plan: Plan, destination: Destination) -> dict[str, StagedFile]:
    found = {}
    for path, stored in plan.objects.items():
        size = len(plan.shards[path].header.raw) if path in plan.shards else stored.size
        staged = survey.already_staged(path, stored)
        if staged and staged.size == size and is_intact(destination.path / path, staged):
            found[path] = staged
    return found


async def _receive(store: Store, stored: StoredObject, in_hand: bytes | None, target: Path) -> StagedFile:
    digest = hashlib.sha256()
    with target.open("wb") as file:

        def sink(chunk: bytes) -> None:
            digest.update(chunk)
            file.write(chunk)

        if in_hand is None:
            await store.copy(stored, sink)
        else:
            sink(in_hand)
        file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())
        size = file.tell()
    add_permissions(target)
    return StagedFile(size=size, sha256=digest.hexdigest(), etag=stored.etag)


def _log_connection(store: Store) -> None:
    connection = store.connection
    log.info(
        "connected",
        endpoint=connection.url,
        region=connection.region,
        addressing=connection.addressing,
        credentials=store.credentials.origin if store.credentials else "anonymous",
        private_certificates=connection.ca.count("BEGIN"),
    )


def _log_choices(plan: Plan, warnings: list[str]) -> None:
    by_reason = defaultdict(list)
    for path, why in plan.skipped.items():
        by_reason[why].append(path)
    for why, paths in by_reason.items():
        log.info("skipped", why=why, count=len(paths), paths=paths[:50])
    for warning in warnings:
        log.warning("model_warning", message=warning)
