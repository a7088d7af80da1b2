"""Turns everything that an engine names into a staged, proved directory, or waits for a fetcher to do so."""

import asyncio
import dataclasses
import os
import time
from pathlib import Path

from modelstage import __version__
from modelstage.errors import ModelstageError, Reason
from modelstage.model.layout import Role, is_weights
from modelstage.model.paths import JOURNAL, WORK_FOLDER
from modelstage.options import Options, StrPath
from modelstage.pieces.layout import shard_entries
from modelstage.pieces.outage import missing_bytes, outage_cause, report_outage
from modelstage.policy import Policy
from modelstage.proof import Proof
from modelstage.staged import StagedModel, is_staged
from modelstage.staging.causes import no_model
from modelstage.staging.destination import default_destination
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import Change, find_change
from modelstage.staging.stage import accept, keep_in_cache, obtain, open_cache
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Store
from modelstage.stores.location import Connection
from modelstage.stores.retry import call_with_deadline
from modelstage.stores.sources import is_hub_name, is_uri, parse_location, parse_source
from modelstage.system.files import is_writable, try_lock
from modelstage.system.tasks import gather_or_cancel, in_thread
from modelstage_vllm.engine.header_cache import open_cached
from modelstage_vllm.engine.model_checks import check_kind, unverifiable
from modelstage_vllm.engine.setup import server_policy

# vLLM takes these in place of a draft model's name, and then loads none.
_DRAFT_METHODS = ("ngram", "[ngram]")


async def prepare_model(model: StrPath, options: Options, progress: Progress, *, wait: bool = True) -> Proof:
    """Take what a fetcher stages there, or else stage it. Without `wait`, none is expected to begin."""
    policy = server_policy(options)
    if staged := await wait_for_staged_model(model, options, wait=wait):
        if staged.manifest.release != __version__:
            log.warning(
                "release_mismatch",
                message=f"{staged.path} was staged by modelstage {staged.manifest.release}, and this is "
                f"{__version__}. Use one release for the fetcher and the server.",
            )
        proof = await accept(staged, policy, progress)
    else:
        request = StageRequest.for_model(parse_source(model), options)
        request = dataclasses.replace(request, policy=policy, stages=progress.snapshot().stages)
        proof = await obtain(request, default_destination(request, options), progress)
    check_kind(proof.staged, "model")
    return proof


def was_fetched(given: StrPath, staged: StagedModel) -> bool:
    """Whether the user named the staged directory itself, which is then a fetcher's."""
    return parse_location(given).path == staged.path


async def prepare_companion(name: str, role: Role, main: Proof, options: Options, progress: Progress) -> str:
    """The path for an adapter, a draft or a tokenizer. Hub names and folders pass, unless under a demand."""
    policy = main.policy.for_companion()
    if is_uri(name) or is_staged(name) or (policy.demands and os.path.isdir(name)):
        connection = main.staged.manifest.connection
        return str((await stage_companion(name, role, policy, options, progress, connection)).path)
    if policy.demands and name not in _DRAFT_METHODS:
        raise unverifiable(f"The {role} {name!r}")
    return name


async def stage_companion(
    given: StrPath,
    role: Role,
    policy: Policy,
    options: Options,
    progress: Progress,
    connection: Connection | None,
) -> StagedModel:
    """`connection` is the main model's, where there is one."""
    request = StageRequest.for_source(parse_source(given), policy, options, connection)
    request = dataclasses.replace(request, role=role, follows_main=True)
    if (folder := request.source.path) and is_staged(folder):
        proof = await obtain(request, folder, progress, fetched=True)
    else:
        proof = await obtain(request, default_destination(request, options, role), progress)
    check_kind(proof.staged, role)
    return proof.staged


async def wait_for_staged_model(model: StrPath, options: Options, *, wait: bool) -> StagedModel | None:
    """None if `model` is a source to stage. That is decided once, so a folder is never taken half copied."""
    location = parse_location(model)
    if (folder := location.path) is None:
        return None
    may_wait = wait and not is_uri(model) and not is_hub_name(model)
    # In this order, because a fetcher writes its journal before it moves the first file in.
    empty, has_fetcher = await call_with_deadline(
        lambda: (_lacks_weights(folder), _shows_a_fetcher(folder)), location, options.timeout
    )
    if not (has_fetcher or (empty and may_wait)):
        return None
    deadline = time.monotonic() + options.timeout
    announced = False
    while True:
        try:
            return await in_thread(lambda: open_cached(folder, options.state_dir))
        except ModelstageError as error:
            if error.reason is not Reason.NOT_STAGED:
                raise
            missing = error
        if not announced:
            cause = await _explain(missing, model, options)
            plan = f"Waiting up to {options.timeout:.0f} s for a fetcher to stage a model there."
            log.info(
                "waiting_for_manifest", dest=folder, message=f"{cause.problem} {plan}", otherwise=cause.remedy
            )
            announced = True
        if _is_locked(folder):
            deadline = time.monotonic() + options.timeout  # The fetcher has a timeout of its own.
        elif time.monotonic() > deadline:
            cause = await _explain(missing, model, options)
            problem = f"{cause.problem} No fetcher staged a model there in {options.timeout:.0f} s."
            raise missing.replace(problem, cause.remedy)
        await asyncio.sleep(0.1)


def _lacks_weights(folder: Path) -> bool:
    try:
        return not any(map(is_weights, os.listdir(folder)))
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # The store names any other fault.


def _shows_a_fetcher(folder: Path) -> bool:
    return is_staged(folder) or os.path.lexists(folder / JOURNAL) or _is_locked(folder)


def _is_locked(folder: Path) -> bool:
    try:
        with try_lock(folder, shared=True) as quiet:
            return not quiet
    except OSError:
        return False


async def _explain(missing: ModelstageError, model: StrPath, options: Options) -> ModelstageError:
    try:
        request = StageRequest.for_source(parse_source(model), Policy(), options)
    except ModelstageError as error:
        return error
    if (folder := request.source.path) and _shows_a_fetcher(folder):
        return missing
    if folder and not _lacks_weights(folder):
        return missing.replace(
            f"Weights have appeared in {folder}.", "Start again once their copy is complete."
        )
    async with request.open_store(Progress()) as store:
        return await no_model(store, request.source)


async def confirm_source(proof: Proof, options: Options, progress: Progress) -> Proof:
    """The same model, staged again if its objects have changed. This proves the credentials too.

    A container's restart does not rerun the fetcher. It never takes another model, because the other
    replicas would go on answering with the old one.
    """
    staged, manifest = proof.staged, proof.staged.manifest
    request = StageRequest.from_manifest(manifest, proof.policy.pinned_to(None), options)
    dest = _writable(staged.path, progress.state_dir)
    async with request.open_store(progress) as store:
        if request.node_cache and await _goes_on_without(store, request, proof):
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


async def _goes_on_without(store: Store, request: StageRequest, proof: Proof) -> bool:
    """Whether the store is down, and the node cache may have all that the ranks will load."""
    staged = proof.staged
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
        if missing := await in_thread(lambda: missing_bytes(cache, proof, store.progress.snapshot().stages)):
            # Only the ranks know which tensors they skip, and they wait for any that is missing.
            log.warning("node_cache_incomplete", missing_bytes=missing, cause=cause)
        else:
            report_outage(staged.manifest.source, cause, store.progress)
    return True


def _writable(dest: Path, state_dir: Path | None) -> Path | None:
    if is_writable(dest) and is_writable(dest / WORK_FOLDER):
        return dest
    return state_dir / "model" if state_dir and is_writable(state_dir) else None
