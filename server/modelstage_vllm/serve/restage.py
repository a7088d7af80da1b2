"""Checks that the source still holds what the fetcher staged: a container restart does not rerun that."""

import dataclasses
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.model.paths import WORK_FOLDER
from modelstage.options import Options
from modelstage.pieces.layout import shard_entries
from modelstage.pieces.outage import missing_bytes, outage_cause, report_outage
from modelstage.proof import Proof
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import Change, find_change
from modelstage.staging.stage import keep_in_cache, obtain, open_cache
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.system.files import is_writable
from modelstage.system.tasks import gather_or_cancel, in_thread


async def confirm_source(proof: Proof, options: Options, progress: Progress) -> Proof:
    """The same model, staged again if its objects have changed. This proves the credentials too.

    A restart never takes another model, because the other replicas would go on answering with the old one.
    """
    staged, manifest = proof.staged, proof.staged.manifest
    request = StageRequest.from_manifest(manifest, proof.policy.pinned_to(None), options)
    dest = _writable(staged.path, progress.state_dir)
    async with request.open_store(progress) as store:
        if request.node_cache and await _goes_on_without(store, request, staged):
            return proof
        change = await find_change(store, request, staged)
        if change is None or (change is Change.SNAPSHOT and not dest):
            await gather_or_cancel(store.probe(shard.stored) for shard in manifest.shards.values())
            await in_thread(lambda: keep_in_cache(request, staged))
            return proof
    changed = f"{manifest.source} has changed since it was staged as revision {staged.revision[:12]}"
    if change is Change.MODEL or not dest:
        raise ModelstageError(
            Reason.REVISION_MISMATCH if proof.policy.revision else Reason.SOURCE_CHANGED,
            f"{changed}, and "
            + ("a restart keeps to its model." if change is Change.MODEL else "--state-dir is not writable."),
            "Restore the folder, or recreate all pods that serve it, as `kubectl rollout restart` does. "
            "Give each revision its own folder.",
        )
    log.warning("staging_again", message=f"{changed}, but holds the same model.", dest=dest)
    # With the server's own policy too, so that nothing which fails it takes the place of what is staged.
    return await obtain(dataclasses.replace(request, policy=proof.policy), dest, progress)


async def _goes_on_without(store: Store, request: StageRequest, staged: StagedModel) -> bool:
    """Whether the store is down, and the node cache may have all that the ranks will load."""
    with open_cache(request) as cache:
        if not await in_thread(lambda: cache.names_in(shard_entries(staged.manifest))):
            return False
        try:
            probe = store.probe(staged.manifest.shards[staged.main_shards[0]].stored)
            cause = await outage_cause(probe, store)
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
