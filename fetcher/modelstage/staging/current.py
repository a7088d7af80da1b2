"""Compares a staged model with what its store holds."""

from typing import NamedTuple

from modelstage.errors import ModelstageError, Reason
from modelstage.model.paths import EVIDENCE_FILES
from modelstage.staged import StagedModel
from modelstage.staging.listing import list_model
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import find_layout, resolve_layout
from modelstage.staging.reuse import find_staged_file
from modelstage.stores.interface import Store


class Current(NamedTuple):
    """`moved` if the shards are under other keys, as when a Hub cache's `main` names another snapshot."""

    revision: str
    moved: bool = False
    aliases: tuple[str, ...] = ()


async def find_current(store: Store, request: StageRequest, staged: StagedModel) -> Current:
    """From one listing, and without parsing a header where nothing has changed."""
    manifest = staged.manifest
    try:
        folder, listing = await list_model(store, request)
    except ModelstageError as error:
        if error.reason is not Reason.ACCESS_DENIED:  # Streaming needs no listing, so a role may lack it.
            raise
        return Current(staged.revision)
    layout = await find_layout(store, request, folder, listing, staged)
    objects = layout.files | layout.candidates
    same = all(find_staged_file(request, staged, *item) for item in objects.items())
    if not same or objects.keys() != manifest.files.keys():
        model = await resolve_layout(store, request, folder, listing, layout, staged)
        # New evidence can wait for the next pod. Any that was replaced may be why this one has failed.
        outdated = any(
            path not in objects or not find_staged_file(request, staged, path, objects[path])
            for path in manifest.files.keys() & EVIDENCE_FILES
        )
        if outdated or not {*model.revisions} & {*manifest.revisions}:
            return Current(model.revisions[0], aliases=model.revisions[1:])
    return Current(staged.revision, any(s.key != folder.prefix + path for path, s in manifest.shards.items()))
