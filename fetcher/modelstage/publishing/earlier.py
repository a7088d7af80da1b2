"""The list and the signature that a model already has. Nothing is published that contradicts them."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.checks import Check
from modelstage.integrity.digest_list import ListedFile, parse_list
from modelstage.integrity.statement import parse_statement, payload_of
from modelstage.model.layout import holds_weights
from modelstage.model.listing import StoredObject
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.model.skip_rules import Selection
from modelstage.publishing.contents import Contents, read_evidence
from modelstage.publishing.signatures import as_evidence, why_outdated
from modelstage.stores.interface import Store

RESTORE = (
    "Restore it from a sound copy. If you changed the model on purpose, run `modelstage seal --replace`."
)
RESTORE_SIGNED = f"{RESTORE} To push it without this signature, pass --exclude {SIGNATURE}."


@dataclass(frozen=True)
class Earlier:
    """Nothing here tells who made the signature. It is used only to refuse, so that does not matter."""

    digest_list: bytes | None = None
    signature: bytes | None = None
    listed: Mapping[str, ListedFile] | None = None
    signed: Mapping[str, list[Check]] | None = None
    """None also if it cannot be read, or names none of these weights, as when a quantizer copied it."""

    @classmethod
    async def read(
        cls, store: Store, objects: Mapping[str, StoredObject], *, strict: bool = True
    ) -> "Earlier":
        """Unless `strict`, a list that cannot be read is no failure."""
        digest_list = await read_evidence(store, objects, DIGEST_LIST)
        signature = await read_evidence(store, objects, SIGNATURE)
        listed = signed = None
        with contextlib.suppress(*([] if strict else [ModelstageError])):
            listed = None if digest_list is None else parse_list(digest_list)
        with contextlib.suppress(ModelstageError):
            claims = parse_statement(payload_of(signature or b""))
            signed = (
                claims if DIGEST_LIST in claims or any(map(holds_weights, objects.keys() & claims)) else None
            )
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
