"""Catches up with a bucket that changed since the fetcher ran: a container restart does not rerun it."""

import os
from itertools import starmap
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.manifest import check_revision
from modelstage.model.paths import WORK_FOLDER
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.staging.resolve import StageRequest, Survey
from modelstage.staging.stage import stage_model
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.s3.store import Store
from modelstage.stores.s3.uri import parse_source
from modelstage.system.tasks import gather_or_cancel


async def restage_if_changed(
    staged: StagedModel, options: Options, progress: Progress, *, nodes: int
) -> StagedModel:
    """The staged model if the bucket still holds it, else the new revision. This proves the keys too."""
    manifest = staged.manifest
    request = StageRequest(
        source=parse_source(manifest.source),
        selection=manifest.selection,
        # The fetcher may have been given a larger budget than this container.
        max_staged_size=options.max_staged_size + sum(file.size for file in manifest.files.values()),
        expect_revision=None,
    )
    async with Store(manifest.connection, manifest.bucket, options.timeout, progress) as store:
        survey = Survey(store, request, staged)
        try:
            await survey.list()
        except ModelstageError as error:
            if error.reason is not Reason.ACCESS_DENIED:
                raise
            # Streaming needs no listing, so the server's role may lack it.
            await gather_or_cancel(store.probe(shard.stored) for shard in manifest.shards.values())
            return staged
        layout = await survey.choose()
        objects = layout.files | layout.candidates
        if objects.keys() == manifest.files.keys() and all(starmap(survey.already_staged, objects.items())):
            # The same objects make the same revision, so no header needs parsing again.
            await gather_or_cancel(store.probe(shard.stored) for shard in manifest.shards.values())
            return staged
        revision = (await survey.plan()).revision
    if revision == staged.revision:
        return staged

    check_revision(revision, options.expect_revision, manifest.source)
    changed = (
        f"{manifest.source} has changed since it was staged, from {staged.revision[:12]} to {revision[:12]}"
    )
    if nodes > 1:
        raise ModelstageError(
            Reason.SOURCE_CHANGED,
            f"{changed}.",
            "Recreate all pods of the group, so that they stage it together.",
        )
    dest = _writable(staged.path, progress.state_dir)
    if dest is None:
        raise ModelstageError(
            Reason.SOURCE_CHANGED,
            f"{changed}, and there is nowhere to stage it again.",
            "Recreate the pod, or give the server a writable --state-dir.",
        )
    log.warning("staging_again", message=f"{changed}.", dest=dest)
    return await stage_model(request, dest, manifest.connection, options.timeout, progress)


def _writable(dest: Path, state_dir: Path | None) -> Path | None:
    if os.access(dest, os.W_OK) and os.access(dest / WORK_FOLDER, os.W_OK):
        return dest
    return state_dir / "model" if state_dir and os.access(state_dir, os.W_OK) else None
