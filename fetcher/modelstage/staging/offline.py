"""Keeps staged models in the node cache, and stages them from there while the store is unreachable.

A cached copy gets the same proof as a directory that somebody else has staged. Where the store is, and what
is demanded, are never taken from it.
"""

import contextlib
import dataclasses
import shutil
from pathlib import Path

import modelstage
from modelstage.errors import ModelstageError
from modelstage.manifest import FORMAT
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.completeness import missing_bytes
from modelstage.pieces.staged_copy import find_copies, keep_copy, origin_of, unpack_files, unpack_manifest
from modelstage.policy import own_connection
from modelstage.proof import prove, refuse_foreign_files
from modelstage.staged import StagedModel
from modelstage.staging.destination import Destination
from modelstage.staging.request import StageRequest
from modelstage.status.logs import log
from modelstage.stores.retry import stall_window


class _Unusable(Exception):
    """Why a copy will not do."""


def open_cache(request: StageRequest) -> contextlib.closing[NodeCache]:
    assert request.node_cache
    patience = stall_window(request.timeout)
    return contextlib.closing(NodeCache(request.node_cache, request.node_cache_size, patience))


def keep_in_cache(request: StageRequest, staged: StagedModel) -> None:
    """Call it when the store has just confirmed this revision. A failure never costs the start."""
    if request.node_cache:
        with open_cache(request) as cache:
            try:
                keep_copy(cache, staged)
            except OSError as error:
                cache.stop_writing(error)


def stage_from_cache(request: StageRequest, destination: Destination) -> StagedModel | None:
    """None unless it is known which revision is meant, and the cache has all of that."""
    earlier = destination.previous
    if earlier and not request.asks_for(earlier.manifest):
        earlier = None
    if not (earlier or request.policy.is_pinned or request.follows_main):
        return _not_served(request, "the model is not pinned, and has not been staged here before")
    why = "the node cache does not have this revision"
    with open_cache(request) as cache:
        if earlier and earlier.manifest.demands == request.policy.demands:
            try:
                return _checked(cache, request, StagedModel.holding(earlier.path, earlier.manifest))
            except (_Unusable, ModelstageError) as error:
                why = _cause(error)
        if earlier and not request.policy.is_pinned:
            request = dataclasses.replace(request, policy=request.policy.pinned_to(earlier.revision))
        assert request.connection
        origin = origin_of(str(request.source), request.connection, request.selection, request.role)
        for entry in find_copies(cache, origin)[: None if request.policy.is_pinned else 1]:
            folder = destination.scratch / "cached"
            shutil.rmtree(folder, ignore_errors=True)
            try:
                copy = _unpack(cache, entry, request, folder)
            except (_Unusable, ModelstageError, OSError) as error:
                why = _cause(error)
                continue
            if copy:
                incoming = {path: folder / path for path in copy.manifest.files}
                staged = StagedModel(destination.path, destination.publish(copy.manifest, incoming))
                if request.policy.demands:
                    refuse_foreign_files(staged)
                return staged
    return _not_served(request, why)


def _unpack(cache: NodeCache, entry: str, request: StageRequest, folder: Path) -> StagedModel | None:
    """None if it is another revision."""
    found = unpack_manifest(cache, entry, folder)
    if not request.asks_for(found):
        return None
    cache.hold([entry])
    assert request.connection
    assert found.connection
    if sum(abs(file.size) for file in found.files.values()) > request.max_staged_size:
        raise _Unusable("its files are larger than --max-staged-size")
    manifest = dataclasses.replace(
        found,
        format=FORMAT,
        release=modelstage.__version__,
        connection=own_connection(request.connection, found.connection),
        demands=request.policy.demands,
        signer=None,
    )
    unpack_files(cache, entry, manifest, folder)
    return _checked(cache, request, StagedModel.holding(folder, manifest))


def _checked(cache: NodeCache, request: StageRequest, staged: StagedModel) -> StagedModel:
    proof = prove(staged, request.policy)
    staged = proof.staged
    if request.policy.demands and staged.manifest.shards and not proof.evidence.method:
        raise _Unusable("verification is required, and only the store has this model's checksums")
    if missing := missing_bytes(cache, staged, request.stages):
        raise _Unusable(f"the node cache lacks {missing} bytes of its weights")
    return staged


def _cause(error: Exception) -> str:
    return error.problem if isinstance(error, ModelstageError) else str(error)


def _not_served(request: StageRequest, why: str) -> StagedModel | None:
    log.warning("waiting_for_store", source=request.source, why=why)
    return None
