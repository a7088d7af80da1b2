"""Adds a digest list, and perhaps a signature, to a model where it lies."""

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.digest_list import digest_of
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.model.unfinished import overwrite_under_way
from modelstage.publishing.contents import Contents, private_files, read_evidence, refuse_secrets
from modelstage.publishing.earlier import Earlier, Signer, digests_to_sign, outer_evidence, why_outdated
from modelstage.publishing.reader import Reader, for_each_file
from modelstage.staging.listing import list_model
from modelstage.staging.resolve import confirm_unchanged
from modelstage.status.logs import log
from modelstage.stores.interface import KeyTaken, Store, source_changed


async def seal_model(store: Store, contents: Contents, signer: Signer | None, *, replace: bool) -> str:
    """Returns the digest. What is up to date is not written again.

    A load stages private files like any others, so they are listed. That publishes only their hashes.
    """
    folder, files, selection = contents.model.folder, contents.files, contents.model.request.selection
    await refuse_secrets(store, contents, files.keys() - private_files(contents))
    old = await Earlier.read(store, contents.model.listing.objects, strict=not replace)
    if signer and old.signature is not None:
        signer.check_may_replace(old.signature, store.uri(folder.prefix + SIGNATURE))
    if not replace:
        await _refuse_losses(store, contents, old, signing=bool(signer))
    if not old.digest_list or (signer and not old.signature):  # Before hundreds of gigabytes are read.
        await store.check_writable(folder.prefix + (SIGNATURE if old.digest_list else DIGEST_LIST))

    reader = Reader(store, contents, Earlier() if replace else old)
    async with reader.showing_progress("sealing"):
        await for_each_file(sorted(files, key=lambda path: -files[path].size), reader.read)
    # A file may have changed after its turn, and then the list would be stale from the start.
    await contents.confirm_unchanged(store, files)
    await confirm_unchanged(store, contents.model)
    listing, hashed = contents.model.listing, reader.hashed
    entries = contents.entries(hashed)
    digest_list = (entries == old.listed and old.digest_list) or contents.digest_list(hashed)
    digests, signature = digests_to_sign(hashed, digest_list), old.signature
    if signer:
        signature = signer.sign(folder.name, digests, listing, old.signature)
    elif not replace:
        old.refuse_breaking(contents, hashed, selection, "--replace")
    elif signature and (why := why_outdated(signature, contents, hashed, selection)):
        log.warning("signature_outdated", message=f"{why} Sign the model again, with --sign-key.")

    await _write(store, contents, DIGEST_LIST, old.digest_list, digest_list)
    await _write(store, contents, SIGNATURE, old.signature, signature)
    if old.listed and old.listed != entries:
        log.warning(
            "digest_list_replaced",
            earlier_digest=digest_of(old.listed),
            changed=sorted(path for path in entries if old.listed.get(path, entries[path]) != entries[path]),
            added=sorted(entries.keys() - old.listed.keys()),
            removed=sorted(old.listed.keys() - entries.keys()),
        )
    log.info("sealed", source=folder, digest=digest_of(entries), files=len(entries))
    return digest_of(entries)


async def _refuse_losses(store: Store, contents: Contents, old: Earlier, *, signing: bool) -> None:
    """All that can be told before the files are read."""
    folder, selection = contents.model.folder, contents.model.request.selection
    old.refuse_changes(contents)
    # A list would vouch for a mix for good, so it does not matter how long ago the overwrite stopped.
    if not (old.listed or old.signed) and (
        mix := overwrite_under_way(contents.model.plan, contents.model.listing, 0, "")
    ):
        raise mix.replace(
            remedy="Upload the whole model again. If only those were meant to change, pass --replace."
        )
    dropped = [path for path in old.listed or () if path not in contents.listed]
    if unasked := [path for path in dropped if not selection.excludes(path)]:
        problem = f"{DIGEST_LIST} in {folder} lists {abbreviate(unasked)}, which a new one would leave out."
        remedy = "Give the --include and --weights that it was sealed with, or pass --replace."
        raise ModelstageError(Reason.DIGEST_LIST_STALE, problem, remedy, uri=str(folder), path=unasked[0])
    if not signing:
        old.refuse_breaking(contents, old.listed or {}, selection, "--replace")
    if dropped or not old.listed or (signing and not old.signature):
        async for above, objects in outer_evidence(store, folder):
            outer = await Earlier.read(store, objects, strict=False)
            if any((above + path).startswith(folder.prefix) for path in outer.listed or outer.signed or ()):
                raise ModelstageError(
                    Reason.DESTINATION_CONFLICT,
                    f"{folder} is part of the model {folder.at(above)}, whose evidence this would outdate.",
                    "Seal a copy beside that model. Or pass --replace, and then seal that model again.",
                    uri=str(folder),
                )


async def _write(store: Store, contents: Contents, path: str, old: bytes | None, data: bytes | None) -> None:
    if not data or data == old:
        return
    uri = store.uri(key := contents.model.folder.prefix + path)
    try:
        await store.put(key, memoryview(data), replace=old is not None)
    except KeyTaken:  # Perhaps by an attempt whose answer was lost.
        _, listing = await list_model(store, contents.model.request)
        if await read_evidence(store, listing.objects, path) != data:
            raise source_changed(f"Something else has just written {uri}.", uri) from None
