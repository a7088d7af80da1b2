"""Adds a digest list, and perhaps a signature, to a model where it lies."""

from collections.abc import Mapping

from modelstage.errors import abbreviate
from modelstage.integrity.digest_list import ListedFile, digest_of, parse_list
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.model.skip_rules import filter_listing
from modelstage.publishing.contents import Contents, read_evidence
from modelstage.publishing.meter import Meter
from modelstage.publishing.nesting import outer_evidence
from modelstage.publishing.reader import Reader, for_each_file
from modelstage.publishing.signatures import Signer, digests_to_sign, unsigned_paths, why_outdated
from modelstage.staging.listing import list_model
from modelstage.status.logs import log
from modelstage.stores.interface import KeyTaken, Store, source_changed


async def seal_model(store: Store, contents: Contents, signer: Signer | None) -> str:
    """Returns the digest. What is up to date is not written again."""
    folder, objects = contents.model.folder, contents.model.listing.objects
    old_list = await read_evidence(store, objects, DIGEST_LIST)
    old_entries = None if old_list is None else parse_list(old_list)
    old_signature = await read_evidence(store, objects, SIGNATURE)
    if signer and old_signature is not None:
        signer.check_may_replace(old_signature, store.uri(objects[SIGNATURE].key))
    if old_list is None or (signer and old_signature is None):  # Before hundreds of gigabytes are read.
        await store.check_writable(folder.prefix + (SIGNATURE if old_list else DIGEST_LIST))
    if folder.bucket and (outer := await outer_evidence(store, folder)):
        log.warning("inside_sealed_model", message=f"{outer} may no longer match. Seal that model again.")

    hashed = await _hash_files(store, contents)
    listing = await _list_again(store, contents)
    entries = contents.entries(hashed)
    digest_list = old_list if old_list and entries == old_entries else contents.digest_list(hashed)
    digests, signature = digests_to_sign(hashed, digest_list), old_signature
    if signer:
        signature = signer.sign(folder.name, digests, unsigned_paths(listing, digests), old_signature)

    for path, old, new in ((DIGEST_LIST, old_list, digest_list), (SIGNATURE, old_signature, signature)):
        if new and new != old:
            await _write(store, contents, path, new, replace=old is not None)
    if old_entries is not None and old_entries != entries:
        _log_changes(old_entries, entries)
    selection = contents.model.request.selection
    if not signer and signature is not None and (why := why_outdated(signature, contents, hashed, selection)):
        log.warning("signature_outdated", message=f"{why} Sign the model again, with --sign-key.")
    log.info("sealed", source=folder, digest=digest_of(entries), files=len(entries))
    return digest_of(entries)


async def _hash_files(store: Store, contents: Contents) -> dict[str, ListedFile]:
    files = contents.files
    meter = Meter("sealing", sum(stored.size for stored in files.values()))
    reader = Reader(store, contents, meter, {})
    async with meter.shown():
        await for_each_file(sorted(files, key=lambda path: -files[path].size), reader.read)
    return reader.hashed


async def _list_again(store: Store, contents: Contents) -> Listing:
    """A file may have changed after its turn, and then the list would be stale from the start."""
    model = contents.model

    def versions(listing: Listing) -> set[tuple[str, StoredObject | None]]:
        paths = {*contents.files, *filter_listing(listing, model.request.selection)[0]}
        return {(path, listing.objects.get(path)) for path in paths}

    _, listing = await list_model(store, model.request)
    if changed := sorted({path for path, _ in versions(model.listing) ^ versions(listing)}):
        problem = f"{model.folder} changed while it was being sealed: {abbreviate(changed)}."
        raise source_changed(problem, str(model.folder))
    return listing


async def _write(store: Store, contents: Contents, path: str, data: bytes, *, replace: bool) -> None:
    key = contents.model.folder.prefix + path
    try:
        await store.put(key, memoryview(data), replace=replace)
    except KeyTaken:  # Perhaps by an attempt whose answer was lost.
        _, listing = await list_model(store, contents.model.request)
        if await read_evidence(store, listing.objects, path) != data:
            raise source_changed(
                f"Something else has just written {store.uri(key)}.", store.uri(key)
            ) from None


def _log_changes(old: Mapping[str, ListedFile], new: Mapping[str, ListedFile]) -> None:
    log.warning(
        "digest_list_replaced",
        earlier_digest=digest_of(old),
        changed=sorted(path for path in old.keys() & new.keys() if old[path] != new[path]),
        added=sorted(new.keys() - old.keys()),
        removed=sorted(old.keys() - new.keys()),
    )
