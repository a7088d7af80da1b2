"""A model's folder that lies inside another published model, whose files then no longer match its list."""

from modelstage.errors import ModelstageError
from modelstage.model.paths import EVIDENCE_FILES, folders_of
from modelstage.model.skip_rules import Selection
from modelstage.stores.interface import Store
from modelstage.stores.location import Location


async def outer_evidence(store: Store, folder: Location) -> str | None:
    """The URI of that model's list or signature. A role may be allowed to list nothing but its own folder."""
    for above in ["", *folders_of(folder.prefix)][:-1]:
        if Selection().skips_folder(folder.prefix.removeprefix(above)):
            continue
        try:
            keys = {stored.key for stored in (await store.list_page(above)).objects}
        except ModelstageError as error:
            if error.reason.transient:
                raise
            continue
        if found := [above + name for name in EVIDENCE_FILES if above + name in keys]:
            return store.uri(found[0])
    return None
