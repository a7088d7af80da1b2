"""What a model's digest list and signature say of its files, once they have met the demands.

The fetcher judges a store's folder with this, and the server a staged directory.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.checks import Check, first_failed
from modelstage.integrity.demand import Demands
from modelstage.integrity.digest_list import PART_HASH, ListedFile, digest_of, parse_list
from modelstage.integrity.statement import WHOLE, parse_statement, payload_of
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX, Kind, holds_weights, not_part_of
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE
from modelstage.model.skip_rules import Selection
from modelstage.model.vllm_files import is_standard_vocabulary, is_template, may_be_read

_LEFT_OVER = f" If {SIGNATURE} is left over from another model, --exclude it."
_SAME_FILES = "To leave out a file of the main model, give the fetcher and the server the same --exclude."
_CHECKSUM_IN_DOUBT = (
    "Two reads gave the same bytes, so compare a download with the original. If they are equal, the store's "
    "checksum is wrong: `modelstage push` the original, whose digests take its place, or pass --verify off. "
    "If not, the store or a cache holds a damaged copy."
)
# Never `seal`, which would vouch for whatever is there now, such as half of another model.
_RESTORE = "Restore it from a sound copy. Publish a changed model in a folder of its own."


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Without a list or a signature it has no checks, and only the store's checksums are left."""

    demands: Demands = ()
    listed: Mapping[str, ListedFile] | None = None
    signed: Mapping[str, list[Check]] | None = None
    signer: str | None = None
    """None if nobody is trusted. A signature then vouches for the files that it names, as a list would."""
    by_list: bool = False
    """Whether bytes are held to the list. Under a signature that does not cover it, they are not."""

    @property
    def method(self) -> str | None:
        return "digest_list" if self.by_list else None if self.signed is None else "signature"

    def for_messages(self) -> "Evidence":
        """Without its checks, and so small enough to send to another process."""
        return dataclasses.replace(self, listed=None, signed=self.signed and {})

    def method_of(self, path: str) -> str | None:
        covered = self.by_list or self.signer or path in (self.signed or ())
        return self.method if covered and path not in EVIDENCE_FILES else None

    def file_checks(self, path: str, size: int) -> list[Check]:
        """For a file that is read from start to end. Empty only where `method_of` it is None."""
        return [self._entry(path, size).whole()] if self.by_list else self._signed(path, size)

    def part_checks(self, path: str, size: int) -> list[Check]:
        """The finest that there are."""
        return list(self._entry(path, size).parts()) if self.by_list else self._signed(path, size)

    def header_check(self, path: str, size: int) -> Check | None:
        first = next(self._entry(path, size).parts()) if self.by_list else None
        return first if first and first.algorithm == PART_HASH else None

    def sha256(self, path: str, size: int) -> str | None:
        return _plain_sha256(self.file_checks(path, size))

    def judge(
        self, sizes: Mapping[str, int], kind: Kind, selection: Selection, found: Collection[str]
    ) -> str | None:
        """Hold the files that the model consists of to this, and return their digest if it is known.

        `found` is all that the folder has, and `selection` made `sizes` of it.
        """
        sizes = {path: size for path, size in sizes.items() if path not in EVIDENCE_FILES}
        for path, size in sizes.items():
            self._signed(path, size)
            self.file_checks(path, size)
        # Whoever can edit a staged directory can edit its selection too, so a demand brings its own.
        for chosen in (selection, *(demand.selection for demand in self.demands)):
            self._refuse_missing(sizes if self.demands else found, kind, chosen)
        digest = self._digest(sizes)
        for demand in self.demands:
            if demand.digest and demand.digest != digest:
                raise _other_digest(demand.digest, digest)
        return digest

    def mismatch(
        self, what: str, check: Check, *, uri: str = "", path: str = "", twice: bool = False
    ) -> ModelstageError:
        """`twice` says that two reads gave the same bytes."""
        against = {"digest_list": DIGEST_LIST, "signature": SIGNATURE}.get(self.method or "")
        remedy = _CHECKSUM_IN_DOUBT if twice else "Bypass the cache or gateway that damages it on the way."
        if against:
            remedy = f"{_RESTORE} If it is sound, bypass the cache or gateway that damages it."
        if self.method == "signature" and not self.signer:
            remedy += _LEFT_OVER
        source = against or ("the store's checksum" if check.algorithm != "md5" else "its ETag")
        byte_range = f"{check.start}-{max(check.start, check.end - 1)}"
        return ModelstageError(
            Reason.CONTENT_MISMATCH,
            f"Bytes {byte_range} of {what} do not match {source} ({check.algorithm}).",
            remedy,
            uri=uri,
            path=path,
            byte_range=byte_range,
        )

    def _entry(self, path: str, size: int) -> ListedFile:
        entry = (self.listed or {}).get(path)
        if entry is None:
            self._signed(path, size)  # Of a file that was added, that is the graver fault.
            error = _stale(f"{path} is not in it", path)
            raise error.replace(
                remedy=f"{_RESTORE} Or give the --include and --weights that it was published with."
            )
        if entry.size != size:
            raise _stale(f"{path} has {size} bytes, where it lists {entry.size}", path)
        return entry

    def _signed(self, path: str, size: int) -> list[Check]:
        if self.signed is None or not (self.signer or self.by_list or path in self.signed or _is_shard(path)):
            return []
        checks = self.signed.get(path)
        if not (checks or size) and posixpath.basename(path) == "__init__.py":
            # A signature by ranges names no empty file. Any other one could change what the model does.
            checks = [Check(0, 0, "sha256", hashlib.sha256().digest())]
        if not checks:
            raise ModelstageError(
                Reason.FILE_UNSIGNED,
                f"{path} would be used, but {SIGNATURE} does not cover it.",
                "Delete it or --exclude it, or restore the model that was signed.",
                path=path,
            )
        if len(checks) == 1 and checks[0].end == WHOLE:  # A whole file, whose size the signature lacks.
            checks = [dataclasses.replace(checks[0], end=size)]
        edges = [(0, 0), *((check.start, check.end) for check in checks), (size, size)]
        if any(before[1] != after[0] for before, after in itertools.pairwise(edges)):
            raise ModelstageError(
                Reason.CONTENT_MISMATCH,
                f"{path} has {size} bytes, but the ranges that {SIGNATURE} covers do not add up to that.",
                "Upload the file that was signed." + _LEFT_OVER * (not self.signer),
                path=path,
            )
        return checks

    def _refuse_missing(self, present: Collection[str], kind: Kind, selection: Selection) -> None:
        # A third party signs all that it publishes, and copies leave out what serving does not need.
        top = [path for path in self.signed or () if "/" not in path]
        read = [path for path in top if may_be_read(path) or is_template(path)]
        read += [] if "tokenizer.json" in top else filter(is_standard_vocabulary, top)
        due = (self.listed or ()) if self.by_list else (p for p in read if p != "params.json")
        other = not_part_of(kind, {*(self.listed or ()), *(self.signed or ())})
        missing = [
            path
            for path in due
            if path not in present
            and not selection.skips_file(path, 0, beside_safetensors=False)
            and not (selection.ignore_index and path in (HF_INDEX, MISTRAL_INDEX))
            and path not in other
        ]
        if missing and self.by_list:
            error = _stale(f"it lists {abbreviate(missing)}, which is missing", missing[0])
            raise error.replace(remedy=f"{_RESTORE} {_SAME_FILES}")
        if missing:
            problem = f"{SIGNATURE} covers {abbreviate(missing)}, which vLLM would read, but it is missing."
            raise ModelstageError(Reason.FILE_MISSING, problem, f"Restore it. {_SAME_FILES}", path=missing[0])

    def _digest(self, sizes: Mapping[str, int]) -> str | None:
        listed = self.listed or {}
        for path, size in sizes.items():
            entry, signed = listed.get(path), _plain_sha256(self._signed(path, size))
            if self.by_list and entry and signed not in (None, entry.sha256):
                raise _stale(f"{SIGNATURE} has other content for {path}", path)
            if not self.by_list and not (entry and (entry.size, entry.sha256) == (size, signed)):
                return None
        return digest_of({path: listed[path] for path in sizes})


def read_evidence(files: Mapping[str, bytes], demands: Demands, paths: Collection[str]) -> Evidence:
    """`files` has those of EVIDENCE_FILES that exist, and `paths` all that the model may consist of."""
    signatures = []
    for demand in (demand for demand in demands if demand.trusted):
        from modelstage.integrity.signature import verify_signature  # Late: most starts need no cryptography.

        if SIGNATURE not in files:
            raise ModelstageError(
                Reason.SIGNATURE_MISSING,
                f"A signature is demanded, but {SIGNATURE} is missing or excluded.",
                "Sign the model with `modelstage seal --sign-key`, or upload its publisher's signature.",
                path=SIGNATURE,
            )
        signatures.append(verify_signature(files[SIGNATURE], demand.trusted, demand.signers))
    evidence = Evidence(demands=demands)
    if signatures:
        evidence = Evidence(demands=demands, signed=signatures[0].files, signer=signatures[0].signer)
    elif SIGNATURE in files and DIGEST_LIST not in files:
        with contextlib.suppress(ModelstageError):  # Other tools write other things under that name.
            claims = parse_statement(payload_of(files[SIGNATURE]))
            # A quantizer copies it along with the config, and it then names none of the weights.
            if any(path in claims for path in paths if holds_weights(path)):
                evidence = Evidence(demands=demands, signed=claims)
    data, covered = files.get(DIGEST_LIST), DIGEST_LIST in (evidence.signed or ())
    if data is None:
        if covered or any(demand.digest for demand in demands):
            raise ModelstageError(
                Reason.EVIDENCE_MISSING,
                f"{DIGEST_LIST} is missing or excluded, although "
                + (f"{SIGNATURE} covers it." if covered else "a digest is demanded."),
                "Restore it from a sound copy, or from the folder that the model was pushed from.",
                path=DIGEST_LIST,
            )
        return evidence
    if covered and (failed := first_failed(evidence.file_checks(DIGEST_LIST, len(data)), [data])):
        raise evidence.mismatch(DIGEST_LIST, failed, path=DIGEST_LIST)
    return dataclasses.replace(evidence, listed=parse_list(data), by_list=covered or not signatures)


def no_evidence(what: list[str]) -> ModelstageError:
    return ModelstageError(
        Reason.EVIDENCE_MISSING,
        f"Verification is required, but there is no digest list and no checksum of {abbreviate(what)}.",
        "Add digests with `modelstage seal`, or publish the model with `modelstage push`.",
    )


def _is_shard(path: str) -> bool:
    return "/" not in path and path.endswith(".safetensors")


def _plain_sha256(checks: list[Check]) -> str | None:
    return checks[0].value.hex() if len(checks) == 1 and checks[0].algorithm == "sha256" else None


def _stale(fault: str, path: str) -> ModelstageError:
    problem = f"The digest list {DIGEST_LIST} no longer matches the folder: {fault}."
    return ModelstageError(Reason.DIGEST_LIST_STALE, problem, _RESTORE, path=path)


def _other_digest(expected: str, found: str | None) -> ModelstageError:
    state = f"has the digest {found}" if found else f"has a digest list that {SIGNATURE} does not bear out"
    return ModelstageError(
        Reason.DIGEST_MISMATCH,
        f"The model {state}, but {expected} is expected.",
        "Restore the model, or update --expect-digest if the change is meant. "
        "The digest is of the chosen files, so --exclude changes it.",
    )
