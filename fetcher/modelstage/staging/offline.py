"""Keeps staged models in the node cache, and stages them from there while the store is unreachable.

A cached copy gets the same proof as a directory that somebody else has staged. Where the store is, and what
is demanded, are never taken from it.
"""

import contextlib
import dataclasses
import re
import shutil
from pathlib import Path

from modelstage.errors import ModelstageError
from modelstage.manifest import FIRST_FORMAT, LATEST_FORMAT, Manifest
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.completeness import missing_bytes
from modelstage.pieces.staged_copy import find_copies, keep_copy, origin_of, unpack_files, unpack_manifest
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
    if earlier and not _answers(request, earlier.manifest):
        earlier = None
    if not (earlier or request.is_pinned or request.follows_main):
        return _not_served(request, "the model is not pinned, and has not been staged here before")
    why = "the node cache does not have this revision"
    with open_cache(request) as cache:
        if earlier and earlier.manifest.demands == request.demands:
            try:
                return _checked(cache, request, StagedModel.holding(earlier.path, earlier.manifest))
            except (_Unusable, ModelstageError) as error:
                why = _cause(error)
        if earlier and not request.is_pinned:
            request = dataclasses.replace(request, expect_revision=earlier.revision)
        assert request.connection
        origin = origin_of(
            str(request.source), request.connection, request.selection, tokenizer=request.tokenizer
        )
        for entry in find_copies(cache, origin)[: None if request.is_pinned else 1]:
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
                if request.demands:
                    refuse_foreign_files(staged)
                return staged
    return _not_served(request, why)


def _unpack(cache: NodeCache, entry: str, request: StageRequest, folder: Path) -> StagedModel | None:
    """None if it is another revision."""
    found = unpack_manifest(cache, entry, folder)
    if not _answers(request, found):
        return None
    cache.hold([entry])
    assert request.connection
    assert found.connection
    # These two are the store's corrections. The region may become part of a host name.
    region, addressing = found.connection.region, found.connection.addressing
    if not re.fullmatch(r"[A-Za-z0-9-]+", region) or addressing not in ("path", "virtual"):
        raise _Unusable("its manifest has a connection that no store can have given")
    if sum(abs(file.size) for file in found.files.values()) > request.max_staged_size:
        raise _Unusable("its files are larger than --max-staged-size")
    manifest = dataclasses.replace(
        found,
        format=LATEST_FORMAT if request.demands else FIRST_FORMAT,
        connection=dataclasses.replace(request.connection, region=region, addressing=addressing),
        demands=request.demands,
        signer=None,
    )
    unpack_files(cache, entry, manifest, folder)
    return _checked(cache, request, StagedModel.holding(folder, manifest))


def _checked(cache: NodeCache, request: StageRequest, staged: StagedModel) -> StagedModel:
    if proof := prove(staged, request.demands, verify=request.verify):
        if request.demands and staged.manifest.shards and not proof.evidence.method:
            raise _Unusable("verification is required, and only the store has this model's checksums")
        findings = dataclasses.replace(staged.manifest, digest=proof.digest, signer=proof.evidence.signer)
        staged = StagedModel(staged.path, findings)
    if missing := missing_bytes(cache, staged, request.stages):
        raise _Unusable(f"the node cache lacks {missing} bytes of its weights")
    return staged


def _answers(request: StageRequest, manifest: Manifest) -> bool:
    """Whether this request may have led to it, by its own account."""
    endpoint = manifest.connection.endpoint if manifest.connection else ""
    asked = str(request.source), request.source.bucket, request.endpoint, request.selection, request.tokenizer
    return (
        (manifest.source, manifest.bucket, endpoint, manifest.selection, manifest.kind == "tokenizer")
        == asked
        and manifest.satisfies(request.expect_revision)
        and request.shard_key in (None, *(shard.key for shard in manifest.shards.values()))
        and all(manifest.digest in (None, demand.digest) for demand in request.demands if demand.digest)
    )


def _cause(error: Exception) -> str:
    return error.problem if isinstance(error, ModelstageError) else str(error)


def _not_served(request: StageRequest, why: str) -> StagedModel | None:
    log.warning("waiting_for_store", source=request.source, why=why)
    return None
