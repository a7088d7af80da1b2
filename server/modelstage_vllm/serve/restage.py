"""Catches up with a source that changed since the fetcher ran: a container restart does not rerun it."""

import dataclasses
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.manifest import check_revision
from modelstage.model.paths import WORK_FOLDER
from modelstage.options import Options
from modelstage.pieces.completeness import missing_bytes
from modelstage.pieces.layout import shard_entries
from modelstage.pieces.outage import outage_cause, report_outage
from modelstage.staged import StagedModel
from modelstage.staging.current import find_current
from modelstage.staging.offline import keep_in_cache, open_cache
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import stage_model
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.system.files import is_writable
from modelstage.system.tasks import gather_or_cancel, in_thread
from modelstage_vllm.engine.prepare import accept, all_demands


async def restage_if_changed(
    staged: StagedModel, options: Options, progress: Progress, *, nodes: int
) -> StagedModel:
    """The staged model if the store still holds it, else the new revision. This proves the keys too."""
    manifest = staged.manifest
    request = StageRequest.from_manifest(manifest, options, pinned=False)
    dest = _writable(staged.path, progress.state_dir)
    async with request.open_store(progress) as store:
        if request.node_cache and await _goes_on_without(store, request, staged):
            return staged
        revision, moved, aliases = await find_current(store, request, staged)
        if revision == staged.revision and not (moved and dest):
            await gather_or_cancel(store.probe(shard.stored) for shard in manifest.shards.values())
            await in_thread(lambda: keep_in_cache(request, staged))
            return staged

    if moved:  # The revision is the same, so each node may follow by itself.
        changed = f"{manifest.source} has the same model in another snapshot"
        request = StageRequest.from_manifest(manifest, options, pinned=True)
    else:
        if not any(alias.startswith(options.expect_revision or "") for alias in aliases):
            check_revision(revision, options.expect_revision, manifest.source)
        changed = (
            f"{manifest.source} has changed since it was staged, "
            f"from {staged.revision[:12]} to {revision[:12]}"
        )
    if nodes > 1 and not moved:
        raise ModelstageError(
            Reason.SOURCE_CHANGED,
            f"{changed}.",
            "Recreate all pods of the group, so that they stage it together.",
        )
    if dest is None:
        raise ModelstageError(
            Reason.SOURCE_CHANGED,
            f"{changed}, and there is nowhere to stage it again.",
            "Recreate the pod, or give the server a writable --state-dir.",
        )
    log.warning("staging_again", message=f"{changed}.", dest=dest)
    # The server's own demands too, so that nothing which fails them takes the place of what is staged.
    request = dataclasses.replace(request, demands=all_demands(staged, options))
    staged = await stage_model(request, dest, progress)
    await accept(staged, (), options, progress)
    return staged


async def _goes_on_without(store: Store, request: StageRequest, staged: StagedModel) -> bool:
    """Whether the store is down, and the node cache may have all that the ranks will load."""
    with open_cache(request) as cache:
        if not await in_thread(lambda: cache.names_in(shard_entries(staged.manifest))):
            return False
        try:
            probe = store.probe(staged.manifest.shards[staged.main_shards[0]].stored)
            cause = await outage_cause(probe, store.progress)
        except ModelstageError:  # It has answered. The listing tells a change from a refusal.
            return False
        if cause is None:
            return False
        if missing := await in_thread(lambda: missing_bytes(cache, staged, store.progress.snapshot().stages)):
            # Only the ranks know which tensors they skip, and they wait for any that is missing.
            log.warning("node_cache_incomplete", missing_bytes=missing, cause=cause)
        else:
            report_outage(staged.manifest.source, cause, store.progress)
    return True


def _writable(dest: Path, state_dir: Path | None) -> Path | None:
    if is_writable(dest) and is_writable(dest / WORK_FOLDER):
        return dest
    return state_dir / "model" if state_dir and is_writable(state_dir) else None
