"""The lists and signatures that are there already: what would contradict them, and what may replace them."""

import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.checks import Check
from modelstage.integrity.digest_list import ListedFile, parse_list
from modelstage.integrity.evidence import Evidence
from modelstage.integrity.signature import public_pem, read_signing_key, sign, verify_signature
from modelstage.integrity.statement import WHOLE, parse_statement, payload_of
from modelstage.model.layout import holds_weights
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, folders_of, is_safe
from modelstage.model.skip_rules import Selection
from modelstage.publishing.contents import Contents, read_evidence
from modelstage.stores.interface import Store
from modelstage.stores.location import Location

RESTORE = (
    "Restore it from a sound copy. If you changed the model on purpose, run `modelstage seal --replace`."
)
RESTORE_SIGNED = f"{RESTORE} To push it without this signature, pass --exclude {SIGNATURE}."


class Signer:
    """The key of --sign-key."""

    def __init__(self, path: Path) -> None:
        self._key = read_signing_key(path)

    def check_may_replace(self, signature: bytes, uri: str) -> None:
        try:
            verify_signature(signature, public_pem(self._key), ())
        except ModelstageError:
            raise ModelstageError(
                Reason.DESTINATION_CONFLICT,
                f"{uri} was not made with this key, and a folder has room for only one signature.",
                "Move it away if yours is to take its place, or leave out --sign-key.",
                uri=uri,
                path=SIGNATURE,
            ) from None

    def sign(self, name: str, digests: Mapping[str, str], listing: Listing, earlier: bytes | None) -> bytes:
        """Two signatures of one statement differ, so this key's `earlier` is returned if it says the same."""
        signature = sign(name, digests, self._key, _unsigned_paths(listing, digests))
        return earlier if earlier and payload_of(earlier) == payload_of(signature) else signature


def digests_to_sign(hashed: Mapping[str, ListedFile], digest_list: bytes) -> dict[str, str]:
    digests = {path: file.sha256 for path, file in hashed.items()}
    return digests | {DIGEST_LIST: hashlib.sha256(digest_list).hexdigest()}


def _unsigned_paths(listing: Listing, digests: Mapping[str, str]) -> list[str]:
    """What else lies in the folder. The reference tool refuses a copy that has it, unless it is named."""
    used = {folder for path in digests for folder in folders_of(path)}
    ignored = tuple(folder for folder in listing.skipped_folders if folder not in used)
    files = (path for path in listing.objects if path not in digests and not path.startswith(ignored))
    return [path for path in (*ignored, *files) if is_safe(path.removesuffix("/"))]


def as_evidence(claims: Mapping[str, list[Check]] | None) -> Evidence:
    """A signature that covers a digest list names every file. A third party's need name only the weights."""
    return Evidence(signed=claims, signer="whoever signed it" if DIGEST_LIST in (claims or ()) else None)


def why_outdated(
    signature: bytes, contents: Contents, hashed: Mapping[str, ListedFile], selection: Selection
) -> str | None:
    """How the contents contradict the signature, if they do.

    Of its digests, only plain SHA-256 is compared, and only once `hashed` has every file.
    """
    sizes = {path: stored.size for path, stored in contents.listed.items()}
    try:
        claims = parse_statement(payload_of(signature))
        as_evidence(claims).judge(sizes, contents.model.plan.kind, selection, sizes)
    except ModelstageError as error:
        return error.problem
    if sizes.keys() <= hashed.keys():
        for path, digest in digests_to_sign(contents.entries(hashed), contents.digest_list(hashed)).items():
            for check in claims.get(path, ()):
                if (check.algorithm, check.end) == ("sha256", WHOLE) and check.value.hex() != digest:
                    return f"{SIGNATURE} has other content for {path}."
    return None


async def outer_evidence(
    store: Store, folder: Location
) -> AsyncIterator[tuple[str, dict[str, StoredObject]]]:
    """The prefix and objects of each published model around the folder, where a role may list them."""
    for above in ["", *folders_of(folder.prefix)][:-1]:
        if Selection().skips_folder(folder.prefix.removeprefix(above)):
            continue
        if folder.path and not any(os.path.exists(f"/{above}{name}") for name in EVIDENCE_FILES):
            continue  # To list it would look at every file and mount there.
        try:
            page = await store.list_page(above)
        except ModelstageError as error:
            if error.reason.transient:
                raise
            continue
        objects = {stored.key.removeprefix(above): stored for stored in page.objects}
        if objects.keys() & EVIDENCE_FILES:
            yield above, objects


@dataclass(frozen=True)
class Earlier:
    """Nothing here tells who made the signature. It is used only to refuse, so that does not matter."""

    digest_list: bytes | None = None
    signature: bytes | None = None
    listed: Mapping[str, ListedFile] | None = None
    signed: Mapping[str, list[Check]] | None = None
    """None also if it cannot be read, or names none of these weights, as when a quantizer copied it."""

    @classmethod
    async def read(cls, store: Store, objects: Mapping[str, StoredObject], *, strict: bool = True) -> Self:
        """Unless `strict`, a list that cannot be read is no failure."""
        digest_list = await read_evidence(store, objects, DIGEST_LIST)
        signature = await read_evidence(store, objects, SIGNATURE)
        listed = signed = None
        with contextlib.suppress(*([] if strict else [ModelstageError])):
            listed = None if digest_list is None else parse_list(digest_list)
        with contextlib.suppress(ModelstageError):
            claims = parse_statement(payload_of(signature or b""))
            if DIGEST_LIST in claims or any(map(holds_weights, objects.keys() & claims)):
                signed = claims
        return cls(digest_list, signature, listed, signed)

    @property
    def counted(self) -> Collection[str]:
        """The files that the digest is of. A signature that covers a lost list still names them."""
        signed = self.signed or {}
        return self.listed or (signed.keys() - {DIGEST_LIST} if DIGEST_LIST in signed else ())

    def refuse_changes(self, contents: Contents) -> None:
        """By names and sizes alone. A file may be skipped, but must not be gone."""
        model, listed = contents.model, self.listed
        selection, found = model.request.selection, model.listing.objects
        unseen = tuple(model.listing.skipped_folders)
        sizes = {path: stored.size for path, stored in contents.listed.items()}
        paths = [p for p in sizes if listed is not None and (p not in listed or listed[p].size != sizes[p])]
        absent = (p for p in self.counted if p not in found and not p.startswith(unseen))
        paths += [path for path in absent if not selection.skips_file(path, 0, beside_safetensors=False)]
        if paths:
            what = f"{DIGEST_LIST if listed else SIGNATURE} in {model.folder}"
            problem = f"{what} no longer matches: {abbreviate(paths)} came, went or changed."
            raise ModelstageError(Reason.DIGEST_LIST_STALE, problem, RESTORE, path=paths[0])
        try:
            as_evidence(self.signed).judge(sizes, model.plan.kind, selection, found)
        except ModelstageError as error:
            raise error.replace(remedy=RESTORE_SIGNED) from None

    def refuse_breaking(
        self, contents: Contents, hashed: Mapping[str, ListedFile], selection: Selection, otherwise: str
    ) -> None:
        """Raises if the signature would not hold for these contents. The flag `otherwise` gives it up."""
        if self.signed and (why := why_outdated(self.signature or b"", contents, hashed, selection)):
            problem = f"The model's signature would not hold for this choice of files: {why}"
            remedy = f"Choose the files that were signed, give --sign-key, or give it up with {otherwise}."
            raise ModelstageError(Reason.SIGNATURE_INVALID, problem, remedy, path=SIGNATURE)

    def signed_checks(self, path: str, size: int) -> list[Check]:
        """None are needed where the list says the same."""
        checks, entry = as_evidence(self.signed).file_checks(path, size), (self.listed or {}).get(path)
        return [] if entry and checks == [entry.whole()] else checks
