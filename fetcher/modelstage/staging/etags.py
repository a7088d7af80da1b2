"""Whether a store's ETags follow the content. Some gateways make one up, from the name or for all files."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from modelstage.model.listing import StoredObject
from modelstage.staging.reuse import OnDisk
from modelstage.staging.verifier import FileVerifier
from modelstage.stores.interface import Store
from modelstage.system.sizes import MIB

_SAMPLES = ("adapter_config.json", "config.json", "params.json", "tokenizer_config.json")


def are_made_up(objects: Iterable[StoredObject]) -> bool:
    """Whether the listing alone proves that they do not."""
    sizes: dict[str, int] = {}
    return any(
        sizes.setdefault(each.etag, each.size) != each.size or re.fullmatch(r"0+(-\d+)?", each.etag)
        for each in objects
        if each.size
    )


async def are_shown_to_follow(
    store: Store, files: Mapping[str, StoredObject], verifier: FileVerifier, on_disk: OnDisk
) -> bool:
    """By one small file, which is read here instead of later."""
    if not (store.connection and store.connection.endpoint):
        return True  # AWS promises it, and a folder's are times already.
    if not (path := next((name for name in _SAMPLES if name in files and files[name].size <= MIB), None)):
        return False
    stored = files[path]
    verifier.contents[path] = await verifier.read(path, stored, on_disk(path, stored))
    whole = hashlib.md5(verifier.contents[path], usedforsecurity=False)
    in_one_part = hashlib.md5(whole.digest(), usedforsecurity=False).hexdigest() + "-1"
    if stored.etag.lower() in (whole.hexdigest(), in_one_part):
        return True
    return (await store.checksum(stored)).encrypted
