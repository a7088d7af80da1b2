"""What is published of a model: its planned files, its model card and licence, and the evidence it has."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

from modelstage.integrity.digest_list import ListedFile, encode_list
from modelstage.model import limits
from modelstage.model.listing import StoredObject
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE, check_paths
from modelstage.model.skip_rules import EXCLUDED
from modelstage.options import Options
from modelstage.publishing.private_keys import refuse_private_keys
from modelstage.staging.request import StageRequest
from modelstage.staging.resolve import ResolvedModel, resolve_model
from modelstage.staging.small_reads import check_without_staging
from modelstage.status.logs import log
from modelstage.stores.interface import Store
from modelstage.stores.location import Location

_NO_LIMIT = 1 << 62
_DOCUMENT = re.compile(r"README[^/]*\.md|[^/.]*(LICEN[CS]E|COPYING|NOTICE|POLICY)[^/]*\.pdf", re.IGNORECASE)
_MOST_BYTES = {DIGEST_LIST: limits.MAX_DIGEST_LIST_BYTES, SIGNATURE: limits.MAX_SIGNATURE_BYTES}


@dataclass(frozen=True)
class Contents:
    """A model that the planner has accepted."""

    model: ResolvedModel
    listed: dict[str, StoredObject]
    """What the digest list holds."""
    files: dict[str, StoredObject]
    """Those, and the documents that are copied and signed although no server reads them."""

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
    for warning in [*model.plan.warnings, *await check_without_staging(store, model)]:
        log.warning("model_warning", message=warning)
    listed = {path: stored for path, stored in model.plan.objects.items() if path not in EVIDENCE_FILES}
    documents = {
        path: model.listing.objects[path]
        for path, why in model.plan.skipped.items()
        if why != EXCLUDED and _DOCUMENT.fullmatch(path)
    }
    check_paths({*listed, *documents, *EVIDENCE_FILES})
    await refuse_private_keys(store, listed | documents)
    return Contents(model, listed, listed | documents)


async def read_evidence(store: Store, objects: Mapping[str, StoredObject], path: str) -> bytes | None:
    """The list or the signature, if it is among the objects."""
    if path not in objects:
        return None
    limits.check(objects[path].size, _MOST_BYTES[path], f"bytes in {path}")
    return await store.read(objects[path])
