"""What counts as staged already: a whole model, or one object of it."""

from pathlib import Path

from modelstage.errors import ModelstageError
from modelstage.manifest import StagedFile
from modelstage.model.listing import StoredObject
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest


def find_staged_model(request: StageRequest, dest: Path) -> StagedModel | None:
    """The intact model in `dest`, if this request may have made it. The store is not asked."""
    try:
        staged = StagedModel.open(dest)
    except ModelstageError:
        return None
    manifest, ours, theirs = staged.manifest, request.connection, staged.manifest.connection
    same = (manifest.source, manifest.selection) == (str(request.source), request.selection)
    same = same and (not ours or not theirs or ours.has_settings_of(theirs))
    return staged if same and staged.revision.startswith(request.expect_revision or "") else None


def find_staged_file(
    request: StageRequest, earlier: StagedModel | None, path: str, stored: StoredObject
) -> StagedFile | None:
    """An earlier run's record of this very object. Its file may since have been damaged."""
    if earlier is None:
        return None
    manifest = earlier.manifest
    endpoint = manifest.connection.endpoint if manifest.connection else None
    if (manifest.source, endpoint) != (str(request.source), request.endpoint):
        return None  # Not every store's ETags depend on the content alone.
    staged = manifest.files.get(path)
    origin = manifest.shards.get(path) or staged
    return staged if origin and (origin.etag, origin.size) == (stored.etag, stored.size) else None
