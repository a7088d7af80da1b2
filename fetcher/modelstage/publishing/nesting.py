"""A model's folder that lies inside another published model, which may then no longer match its list."""

import os
from collections.abc import AsyncIterator

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.model.paths import EVIDENCE_FILES, folders_of
from modelstage.model.skip_rules import Selection
from modelstage.stores.interface import Store
from modelstage.stores.location import Location


async def outer_evidence(
    store: Store, folder: Location
) -> AsyncIterator[tuple[str, dict[str, StoredObject]]]:
    """The prefix and the objects of each such model. A role may be allowed to list only its own folder."""
    for above in ["", *folders_of(folder.prefix)][:-1]:
        if Selection().skips_folder(folder.prefix.removeprefix(above)):
            continue
        if folder.path and not any(os.path.exists(f"/{above}{name}") for name in EVIDENCE_FILES):
            continue  # To list it would look at every file and mount there.
        try:
            objects = {
                stored.key.removeprefix(above): stored for stored in (await store.list_page(above)).objects
            }
        except ModelstageError as error:
            if error.reason.transient:
                raise
            continue
        if objects.keys() & EVIDENCE_FILES:
            yield above, objects
