"""What is published of a model: its planned files, its model card and licence, and the evidence it has."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from modelstage.integrity.digest_list import ListedFile, encode_list
from modelstage.model import limits
from modelstage.model.listing import StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, check_paths
from modelstage.model.skip_rules import EXCLUDED
from modelstage.options import Options
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import ResolvedModel, resolve_model
from modelstage.staging.small_reads import check_without_staging
from modelstage.status.logs import log
from modelstage.stores.interface import Store, source_changed
from modelstage.stores.location import Location
from modelstage.system.tasks import gather_or_cancel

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
