"""What is published of a model: its planned files, its model card and licence, and the evidence it has.

What the user cannot have meant to publish, such as a secret, is left out or refused.
"""

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.integrity.digest_list import ListedFile, encode_list
from modelstage.model import limits
from modelstage.model.listing import StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, check_paths
from modelstage.model.skip_rules import EXCLUDED
from modelstage.options import Options
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import ResolvedModel, check_without_staging, resolve_model
from modelstage.status.logs import log
from modelstage.stores.interface import Store, source_changed
from modelstage.stores.location import Location
from modelstage.system.sizes import KIB
from modelstage.system.tasks import gather_or_cancel, in_thread

_LARGEST_FILE = 256 * KIB
_PRIVATE_NAME = re.compile(
    r"\..*|.*\.(env|key|p12|pfx|jks|keystore|ppk|tfstate|tfvars)|(stored_tokens|token|kubeconfig|rclone\.conf)"
    r"|(credentials|secrets?)(\.(json|ya?ml|toml|ini|csv|txt))?",
    re.IGNORECASE,
)
_SECRET = re.compile(
    # Code that handles keys names the first line too, but closes its string before any base64.
    rb"""-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----[^"']{0,200}?[A-Za-z0-9+/]{40}"""
    rb"|\bhf_(?=[a-z]*[A-Z])(?=[A-Z]*[a-z])[A-Za-z]{34}\b"  # Not a placeholder, such as hf_xxx.
    rb"|(?i:secret_?access_?key\W{1,8}(?!\S*EXAMPLE)[a-z0-9+/]{40}(?!\w))"
)
_HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{2}/)?[0-9a-f]{40,64}")
_NO_LIMIT = 1 << 62
_DOCUMENT = re.compile(r"README[^/]*\.md|[^/.]*(LICEN[CS]E|COPYING|NOTICE|POLICY)[^/]*\.pdf", re.IGNORECASE)
_MOST_BYTES = {DIGEST_LIST: limits.MAX_DIGEST_LIST_BYTES, SIGNATURE: limits.MAX_SIGNATURE_BYTES}


@dataclass(frozen=True)
class Contents:
    """A model that the planner has accepted."""

    model: ResolvedModel
    files: dict[str, StoredObject]
    """The planned files, and the documents that are copied and signed although no server reads them."""
    written: dict[str, str]
    """In a folder, each file's change time. An ETag there misses a write that puts the file's time back."""

    @functools.cached_property
    def listed(self) -> dict[str, StoredObject]:
        """What the digest list holds."""
        return {path: stored for path, stored in self.model.plan.objects.items() if path in self.files}

    async def confirm_unchanged(self, store: Store, paths: Iterable[str]) -> None:
        for path in filter(self.written.__contains__, paths):
            if (await store.probe(self.files[path])).modified != self.written[path]:
                uri = store.uri(self.files[path].key)
                raise source_changed(f"{uri} was written while the model was being read.", uri)

    def entries(self, hashed: Mapping[str, ListedFile]) -> dict[str, ListedFile]:
        return {path: hashed[path] for path in self.listed}

    def digest_list(self, hashed: Mapping[str, ListedFile]) -> bytes:
        return encode_list(self.entries(hashed))


def request_for(source: Location, options: Options) -> StageRequest:
    """Nothing is staged, so no size is too large. The evidence is judged later, as the bytes are read."""
    return StageRequest.for_model(
        source, dataclasses.replace(options, verify="off", max_staged_size=_NO_LIMIT)
    )


async def find_contents(store: Store, request: StageRequest) -> Contents:
    model = await resolve_model(store, request)
    listed = {path: stored for path, stored in model.plan.objects.items() if path not in EVIDENCE_FILES}
    documents = {
        path: model.listing.objects[path]
        for path, why in model.plan.skipped.items()
        if why != EXCLUDED and _DOCUMENT.fullmatch(path)
    }
    files = listed | documents
    check_paths({*files, *EVIDENCE_FILES})
    probes = await gather_or_cancel(store.probe(stored) for stored in files.values() if model.folder.path)
    for warning in [*model.plan.warnings, *await check_without_staging(store, model)]:
        log.warning("model_warning", message=warning)
    return Contents(model, files, {path: probe.modified for path, probe in zip(files, probes, strict=False)})


async def read_evidence(store: Store, objects: Mapping[str, StoredObject], path: str) -> bytes | None:
    """The list or the signature, if it is among the objects."""
    if path not in objects:
        return None
    limits.check(objects[path].size, _MOST_BYTES[path], f"bytes in {path}")
    return await store.read(objects[path])


def private_files(contents: Contents) -> list[str]:
    """Those that are hidden, or have a name under which secrets are kept. No model reads one."""
    return [
        path
        for path in sorted(contents.files.keys() - contents.model.plan.shards.keys())
        for name in path.split("/")
        if _PRIVATE_NAME.fullmatch(name) and not _is_named(contents, path, name)
    ]


async def for_push(
    store: Store, contents: Contents, sealed: Collection[str], there: Collection[str]
) -> Contents:
    """Without the private files. What is `there` at the destination is published already, so it stays."""
    private = {*private_files(contents)}.difference(there)
    if paths := sorted(private.intersection(sealed)):
        raise _refusal(paths, "may hold secrets, and to leave it out would change the source's digest")
    files = {path: stored for path, stored in contents.files.items() if path not in private}
    new = files.keys() - there
    await in_thread(lambda: _refuse_links(contents, new))
    await refuse_secrets(store, contents, new)
    if private:
        message = "These may hold secrets, and are not pushed. To publish one, name it with --include."
        log.warning("files_left_out", message=message, paths=sorted(private))
    return dataclasses.replace(contents, files=files)


async def refuse_secrets(store: Store, contents: Contents, paths: Collection[str]) -> None:
    """The model may need such a file, so it cannot be left out."""

    async def check(path: str) -> None:
        data = await store.read(contents.files[path])
        if _SECRET.search(data.replace(b"\0", b"")):  # PowerShell saves UTF-16.
            raise _refusal(
                [path], "holds a private key or a token, which every reader of the model would get"
            )

    small = (path for path in paths if contents.files[path].size <= _LARGEST_FILE)
    await gather_or_cancel(
        check(path)
        for path in small
        if not (path.endswith(".safetensors") or _is_named(contents, path, posixpath.basename(path)))
    )


def _refuse_links(contents: Contents, paths: Collection[str]) -> None:
    if not (folder := contents.model.folder.path):
        return
    inside, selection = os.path.join(os.path.realpath(folder), ""), contents.model.request.selection
    targets = {
        path: os.path.realpath(folder / path) for path in sorted(paths) if not selection.includes(path)
    }
    if out := [p for p, to in targets.items() if not (to.startswith(inside) or _HUB_BLOB.fullmatch(to))]:
        raise _refusal(out, f"lies outside the folder, through a symbolic link to {targets[out[0]]}")


def _is_named(contents: Contents, path: str, name: str) -> bool:
    """Whether --include takes the path by this name in it. `*` and `*.json` say nothing about a secret."""
    selection = contents.model.request.selection
    parts = (part for pattern in selection.include for part in pattern.split("/"))
    return selection.includes(path) and any(part[:1] != "*" and fnmatchcase(name, part) for part in parts)


def _refusal(paths: list[str], why: str) -> ModelstageError:
    others = f" So it is with {abbreviate(paths[1:])}." if paths[1:] else ""
    remedy = "Leave it out with --exclude. If it is meant to be published, name it with --include."
    return ModelstageError(Reason.BAD_SOURCE, f"{paths[0]} {why}.{others}", remedy, path=paths[0])
