"""Compares a staged model with what its store holds."""

from enum import Enum, auto

from modelstage.errors import ModelstageError, Reason
from modelstage.model.paths import EVIDENCE_FILES, folders_of
from modelstage.staged import StagedModel
from modelstage.staging.listing import list_model
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import find_layout, resolve_layout
from modelstage.staging.reuse import find_staged_file
from modelstage.stores.interface import Store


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
    layout = await find_layout(store, request, folder, listing, staged)
    objects = layout.files | layout.candidates
    same = {
        path for path, stored in listing.objects.items() if find_staged_file(request, staged, path, stored)
    }
    if not objects.keys() == manifest.files.keys() <= same:
        model = await resolve_layout(store, request, folder, listing, layout, staged)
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
