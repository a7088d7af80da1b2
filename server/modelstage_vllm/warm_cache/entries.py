"""The warm cache's objects in the store, and how they are read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Store
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel
from modelstage_vllm.warm_cache.key import Facts, differences

FORMAT = 1
_COMPARED_ENTRIES = 50


@dataclass(frozen=True, kw_only=True)
class Entry:
    """KEY.json: the facts that a cache is for, the digest of its archive, and perhaps a signature of both."""

    format: int = FORMAT
    facts: Facts
    sha256: str
    signature: str | None = None


async def download_archive(store: Store, stored: StoredObject, path: Path) -> str:
    """Returns the SHA-256 of what arrived."""
    digest = hashlib.sha256()
    with path.open("wb") as file:

        def write(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        await store.copy(stored, write)
    return digest.hexdigest()


async def read_entry(store: Store, stored: StoredObject) -> Entry:
    if stored.size > MIB:
        raise ValueError(f"{stored.key} is too large for an entry")
    entry = msgspec.json.decode(await store.read(stored), type=Entry)
    if entry.format != FORMAT:
        raise ValueError(f"{stored.key} has format {entry.format}, and this modelstage reads {FORMAT}")
    return entry


async def differences_from_nearest(store: Store, objects: dict[str, StoredObject], facts: Facts) -> list[str]:
    async def compare(stored: StoredObject) -> list[str]:
        try:
            return differences(facts, (await read_entry(store, stored)).facts)
        except (ModelstageError, ValueError):
            return []

    entries = [stored for name, stored in objects.items() if name.endswith(".json")][:_COMPARED_ENTRIES]
    found = await gather_or_cancel(map(compare, entries))
    return min(filter(None, found), key=len, default=["the cache is empty"])
