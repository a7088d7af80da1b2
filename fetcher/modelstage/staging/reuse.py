"""What counts as staged already: a whole model, or one object of it."""

from collections.abc import Callable
from pathlib import Path

from msgspec import UNSET

from modelstage.errors import ModelstageError
from modelstage.manifest import StagedFile
from modelstage.model.listing import StoredObject
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.staged import StagedModel, read_intact
from modelstage.staging.request import StageRequest

OnDisk = Callable[[str, StoredObject], bytes | None]
"""Gives what an earlier run staged of an object, if that is intact."""


def find_staged_model(request: StageRequest, dest: Path) -> StagedModel | None:
    """The intact model in `dest`, if this request may have made it. The store is not asked."""
    try:
        staged = StagedModel.open(dest)
        prove(staged, Policy(verify=False))
    except ModelstageError:
        return None
    manifest, ours, theirs = staged.manifest, request.connection, staged.manifest.connection
    same = request.asks_for(manifest) and manifest.demands == request.policy.demands
    return staged if same and (not ours or not theirs or ours.has_settings_of(theirs)) else None


def reader_of(request: StageRequest, earlier: StagedModel | None) -> OnDisk:
    def on_disk(path: str, stored: StoredObject) -> bytes | None:
        staged = find_staged_file(request, earlier, path, stored)
        return read_intact(earlier.path / path, staged) if staged and earlier else None

    return on_disk


def find_staged_file(
    request: StageRequest, earlier: StagedModel | None, path: str, stored: StoredObject
) -> StagedFile | None:
    """An earlier run's record of this very object. Its file may since have been damaged."""
    if earlier is None or not request.has_source_of(earlier.manifest):
        return None  # Not every store's ETags depend on the content alone.
    manifest = earlier.manifest
    staged = manifest.files.get(path)
    origin = manifest.shards.get(path) or staged
    same = origin and (origin.etag, origin.size) == (stored.etag, stored.size)
    return staged if origin and same and origin.modified in (UNSET, stored.modified) else None
