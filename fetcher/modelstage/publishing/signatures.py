"""Whether a signature that is there can stay, and making a new one."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.integrity.digest_list import ListedFile
from modelstage.integrity.evidence import Evidence
from modelstage.integrity.signature import verify_signature
from modelstage.integrity.signing import public_pem, read_signing_key, sign
from modelstage.integrity.statement import WHOLE, parse_statement, payload_of
from modelstage.model.listing import Listing
from modelstage.model.paths import DIGEST_LIST, SIGNATURE, folders_of, is_safe
from modelstage.model.skip_rules import Selection
from modelstage.publishing.contents import Contents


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

    def sign(
        self, name: str, digests: Mapping[str, str], others: Sequence[str], earlier: bytes | None
    ) -> bytes:
        """Two signatures of one statement differ, so this key's `earlier` is returned if it says the same."""
        signature = sign(name, digests, self._key, others)
        return earlier if earlier and payload_of(earlier) == payload_of(signature) else signature


def digests_to_sign(hashed: Mapping[str, ListedFile], digest_list: bytes) -> dict[str, str]:
    digests = {path: file.sha256 for path, file in hashed.items()}
    return digests | {DIGEST_LIST: hashlib.sha256(digest_list).hexdigest()}


def unsigned_paths(listing: Listing, digests: Mapping[str, str]) -> list[str]:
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
