"""Holds a staged directory to its evidence. A demanded digest or signature leaves the manifest no say."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.checks import CRCS, Check, first_failed
from modelstage.integrity.demand import Demands
from modelstage.integrity.evidence import Evidence, no_evidence, read_evidence
from modelstage.model import limits
from modelstage.model.contents import read_modules
from modelstage.model.headers import Header, parse_header, parse_index
from modelstage.model.layout import Role, choose_layout, holds_weights
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, MANIFEST_NAME, SIGNATURE, WORK_FOLDER
from modelstage.model.plan import make_plan
from modelstage.model.skip_rules import Selection
from modelstage.model.small_files import check_modules
from modelstage.model.vllm_files import is_standard_vocabulary, is_template, may_be_read, sizes_in
from modelstage.policy import Policy, own_connection
from modelstage.staged import RESTAGE, Manifest, StagedFile, StagedModel
from modelstage.status.progress import Progress
from modelstage.status.records import NO_CHECK, Verified
from modelstage.system.sizes import MIB

_METHODS = (*CRCS, "md5", "sha256", "digest_list", "signature")
_NOT_THE_MODELS = (MANIFEST_NAME, WORK_FOLDER, "lost+found")


@dataclass(frozen=True)
class Proof:
    """All that is staged has met the evidence. The shards are held to it as they stream."""

    staged: StagedModel
    """Its manifest has the digest, the signer and the connection that were proved. Use no other."""
    policy: Policy
    """With the fetcher's demands."""
    evidence: Evidence


def report_small_files(manifest: Manifest, proof: Proof | None, progress: Progress) -> Verified:
    """Without a proof, what the fetcher found is reported."""
    found = Verified(manifest.revision, manifest.digest, manifest.signer)
    if proof:
        found.digest, found.signer = proof.staged.digest, proof.staged.manifest.signer
    for path in manifest.files.keys() - manifest.shards.keys() - {*EVIDENCE_FILES}:
        file = manifest.files[path]
        recorded = file.verified_by if file.verified_by in _METHODS else NO_CHECK
        method = proof.evidence.method_of(path) if proof else None
        found.add(method or str(recorded), file.size)
    progress.staged(manifest.source, manifest.revision)
    progress.verified_files(manifest.source, found)
    return found


def prove(staged: StagedModel, policy: Policy) -> Proof:
    """`policy` is this process's own, and the fetcher's demands hold too."""
    manifest = staged.manifest
    manifest.check_pin(policy.revision, staged.path)
    policy = policy.joined(manifest.demands)
    if not policy.demands:
        refuse_misleading_files(staged.path, manifest)
    if not policy.verify:
        return Proof(staged, policy, Evidence())
    if demands := policy.demands:  # It may have been opened on the word of another process.
        staged = StagedModel.holding(staged.path, manifest)
    try:
        if policy.store and manifest.connection:
            manifest = replace(manifest, connection=own_connection(policy.store, manifest.connection))
        evidence = read_evidence(_evidence_files(staged, demands), demands, manifest.files)
        sizes = {path: (manifest.shards.get(path) or file).size for path, file in manifest.files.items()}
        # Without a demand, the fetcher has seen that nothing is missing from the folder.
        digest = evidence.judge(
            sizes, manifest.kind, manifest.selection, found=evidence.listed or evidence.signed or ()
        )
        for path in sizes.keys() - EVIDENCE_FILES:
            _check_file(staged, path, evidence)
        if demands:
            refuse_foreign_files(staged)
            _check_plan(staged, sizes)
            if manifest.kind == "model" and "modules.json" in sizes:
                check_modules(read_modules(staged.content("modules.json"), "modules.json"), sizes)
    except ModelstageError as error:
        raise error.replace(f"In {staged.path}, staged from {manifest.source}: {error.problem}") from None
    manifest = replace(manifest, digest=digest, signer=evidence.signer)
    return Proof(replace(staged, manifest=manifest), policy, evidence)


def _evidence_files(staged: StagedModel, demands: Demands) -> dict[str, bytes]:
    found = {}
    for path, most in evidence_to_read(staged.manifest.files, demands).items():
        limits.check(staged.manifest.files[path].size, most, f"bytes in {path}")
        found[path] = staged.content(path)
    return found


def evidence_to_read(paths: Collection[str], demands: Demands) -> dict[str, int]:
    """Each with its largest size. Beside a list, a signature adds nothing until somebody is trusted."""
    most = {DIGEST_LIST: limits.MAX_DIGEST_LIST_BYTES}
    if DIGEST_LIST not in paths or any(demand.trusted for demand in demands):
        most[SIGNATURE] = limits.MAX_SIGNATURE_BYTES
    return {path: size for path, size in most.items() if path in paths}


def _check_file(staged: StagedModel, path: str, evidence: Evidence) -> None:
    """Opening the directory has shown that each file has the SHA-256 that the manifest gives."""
    file = staged.manifest.files[path]
    if shard := staged.manifest.shards.get(path):
        check = evidence.header_check(path, shard.size)
        failed = check and (
            check if check.end != file.size else first_failed([check], [staged.content(path)])
        )
    elif not evidence.method_of(path):
        if evidence.demands and holds_weights(path) and not file.verified_by:
            raise no_evidence([path])
        return
    else:
        failed = failed_check(staged.path / path, file, evidence.file_checks(path, file.size))
    if failed:
        raise evidence.mismatch(f"the staged {path}", failed, path=path).replace(remedy=RESTAGE)


def failed_check(path: Path, intact: StagedFile, checks: list[Check]) -> Check | None:
    """The file is read only if its recorded SHA-256 does not settle that."""
    if checks == [Check(0, intact.size, "sha256", bytes.fromhex(intact.sha256))]:
        return None
    with path.open("rb") as file:
        failed = first_failed(checks, iter(lambda: file.read(4 * MIB), b""))
    return failed or (checks[-1] if checks[-1].end != intact.size else None)


def refuse_foreign_files(staged: StagedModel) -> None:
    """vLLM and transformers open whatever has a name that they know."""
    foreign = []

    def unreadable(error: OSError) -> None:
        foreign.append(os.path.relpath(error.filename, staged.path))

    for folder, folders, names in os.walk(staged.path, onerror=unreadable):
        if folder == str(staged.path):
            folders[:], names[:] = (
                [n for n in each if n not in _NOT_THE_MODELS] for each in (folders, names)
            )
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        paths = (os.path.relpath(os.path.join(folder, name), staged.path) for name in (*names, *links))
        foreign += [path for path in paths if path not in staged.manifest.files]
    if foreign:
        raise ModelstageError(
            Reason.FILE_UNSIGNED,
            f"Nothing vouches for {abbreviate(sorted(foreign))}, which was not staged in {staged.path}.",
            "Remove it. Under a demand, a model needs a directory to itself.",
            path=min(foreign),
        )


def refuse_misleading_files(folder: Path, manifest: Manifest, ours: Collection[str] = ()) -> None:
    """Somebody else's config, template or vocabulary would change the answers. Other files may stay."""
    for name in sorted(sizes_in(folder).keys() - manifest.files.keys() - {*ours}):
        # vLLM takes a folder with such weights for Mistral's format, although it does not load them.
        mistral = name.startswith("consolidated") and name.endswith(".safetensors")
        is_read = mistral or may_be_read(name) or is_template(name) or is_standard_vocabulary(name)
        if is_read and manifest.kind != "adapter":
            problem = f"{folder / name} would be read by vLLM as part of the model, but was not staged."
            remedy = "Move it into the source, or elsewhere and name it with a flag such as --chat-template."
            raise ModelstageError(Reason.DESTINATION_CONFLICT, problem, remedy)


def _check_plan(staged: StagedModel, sizes: dict[str, int]) -> None:
    """Make the plan again from the verified files: it says which tensors are loaded, and from where."""
    manifest = staged.manifest
    listing = Listing({path: StoredObject(path, size, "-") for path, size in sizes.items()})
    role: Role = "tokenizer" if manifest.kind == "tokenizer" else "model"
    layout = choose_layout(listing, Selection(include=("*",)), role)
    planned = {}
    if layout and layout.kind in ("model", "presharded"):
        weight_map = parse_index(staged.content(layout.index), layout.index) if layout.index else None
        headers = {}
        for path in layout.candidates.keys() | manifest.shards.keys():
            raw = staged.content(path)
            # The load will want the same tensors, and `reads` remembers them.
            is_read_whole = path in manifest.shards and not manifest.shards[path].skip
            tensors = (
                staged.reads([path])[0].tensors if is_read_whole else parse_header(raw, sizes[path], path)
            )
            headers[path] = Header.of(raw, tensors)
        if set((weight_map or {}).values()) & sizes.keys() <= headers.keys():
            planned = {p: (s.skip, s.side) for p, s in make_plan(layout, weight_map, headers).shards.items()}
    recorded = {path: (shard.skip, shard.side) for path, shard in manifest.shards.items()}
    keys = {shard.key for shard in manifest.shards.values()}
    if not layout or (layout.kind, planned, len(keys)) != (manifest.kind, recorded, len(recorded)):
        raise ModelstageError(
            Reason.STAGE_DAMAGED, f"{MANIFEST_NAME} does not follow from the files.", RESTAGE
        )
