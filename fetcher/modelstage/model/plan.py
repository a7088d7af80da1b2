"""The second decision, from the index and the headers: exactly which tensors come from which objects."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.contents import shorten
from modelstage.model.headers import STALE_REMEDY, Header, assign_tensors
from modelstage.model.layout import Kind, Layout, rank_of
from modelstage.model.listing import StoredObject
from modelstage.model.shard_names import VARIANT, set_of, variants_by_tensors
from modelstage.model.skip_rules import SMALL_WEIGHTS
from modelstage.model.stages import MTP

LEFTOVER = "leftover shard"
_USUAL_SHARD = re.compile(r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors")


@dataclass(frozen=True)
class PlannedShard:
    """A shard to stream. `skip` and `side` are as in the manifest."""

    stored: StoredObject
    header: Header
    skip: tuple[str, ...] = ()
    side: bool = False


@dataclass(frozen=True)
class Plan:
    """Exactly what the model consists of: `files` are staged whole, and `shards` are streamed."""

    kind: Kind
    files: dict[str, StoredObject]
    shards: dict[str, PlannedShard]
    skipped: dict[str, str]
    warnings: list[str]

    @property
    def objects(self) -> dict[str, StoredObject]:
        return self.files | {path: shard.stored for path, shard in self.shards.items()}

    @property
    def main_shards(self) -> dict[str, PlannedShard]:
        return {path: shard for path, shard in self.shards.items() if not shard.side}

    @property
    def revision(self) -> str:
        return revision_of(self.objects)

    @property
    def staged_bytes(self) -> int:
        headers = sum(len(shard.header.raw) for shard in self.shards.values())
        return headers + sum(stored.size for stored in self.files.values())


def revision_of(objects: Mapping[str, StoredObject]) -> str:
    chosen = sorted((path, stored.size, stored.etag) for path, stored in objects.items())
    return hashlib.sha256(msgspec.json.encode(chosen)).hexdigest()


def main_shards(layout: Layout, weight_map: Mapping[str, str] | None) -> dict[str, StoredObject]:
    if weight_map is None:
        if not layout.candidates:
            problem = "There is an index, but no shard."
            raise ModelstageError(Reason.SHARD_MISSING, problem, "Upload the shards.")
        return layout.candidates
    present = layout.spare | layout.files | layout.candidates
    named = sorted(set(weight_map.values()))
    if missing := [path for path in named if path not in present]:
        shown = [f"{path} ({layout.skipped[path]})" if path in layout.skipped else path for path in missing]
        # With no other shard to take its place, ignoring the index would only hide the gap.
        replaced = any(_USUAL_SHARD.fullmatch(path) for path in layout.candidates.keys() - named)
        raise ModelstageError(
            Reason.SHARD_MISSING,
            f"{layout.index} names {len(named)} shards, and {len(missing)} missing: {abbreviate(shown)}.",
            "Upload what is missing." + (f" {STALE_REMEDY}" if replaced else ""),
            path=missing[0],
        )
    return {path: present[path] for path in named}


def make_plan(
    layout: Layout, weight_map: Mapping[str, str] | None, headers: Mapping[str, Header | ModelstageError]
) -> Plan:
    """`headers` covers the candidates and the main shards. A broken one matters only if it is needed."""
    main = main_shards(layout, weight_map)
    layout = layout.with_folders_of(main)
    variants = variants_by_tensors(headers, main if weight_map else (), layout.files)
    main = {path: stored for path, stored in main.items() if path not in variants}
    sound: dict[str, Header] = {}
    for path in main:
        if isinstance(header := headers[path], ModelstageError):
            raise header
        sound[path] = header
    homes: dict[str, str] = {}
    skips: dict[str, list[str]] = {}
    if layout.kind == "presharded":
        _check_ranks(sound)
    else:
        homes, skips = assign_tensors(sound, weight_map or {}, layout.index)
    if main and not any(header.largest for header in sound.values()):
        problem = f"{abbreviate(list(main))} holds no tensor."
        raise ModelstageError(Reason.SHARD_CORRUPT, problem, "Upload it again.")

    unwanted = {path: VARIANT for path in sorted(variants) if not layout.selection.includes(path)}
    files = {path: s for path, s in layout.files.items() if path not in main and path not in unwanted}
    shards = {path: PlannedShard(main[path], sound[path], tuple(skips.get(path, ()))) for path in main}
    plan = Plan(layout.kind, files, shards, layout.skipped | unwanted, [])
    sets = {set_of(path) for path in main} - {None}
    for path, stored in layout.candidates.items():
        if path in main or path in unwanted:
            continue
        if not weight_map:
            files[path] = stored
            continue
        if set_of(path) in sets:
            _check_not_omitted(path, headers[path], homes, layout.index)
        _place_unindexed(plan, path, stored, headers[path], homes)
    if absent := [shorten(name) for name in weight_map or () if name not in homes]:
        plan.warnings.append(
            f"{layout.index} names {abbreviate(absent)}, which none of its shards has. "
            "The load is refused if the model needs that."
        )
    return plan


def _check_not_omitted(
    path: str, header: Header | ModelstageError, homes: Mapping[str, str], index: str | None
) -> None:
    """For a file that is numbered as one of the index's shards. The model runs without its draft."""
    if isinstance(header, ModelstageError):
        raise header
    if own := next((name for name in header.names if name not in homes and not MTP.search(name)), None):
        raise ModelstageError(
            Reason.INDEX_STALE,
            f"{index} is incomplete: it leaves out {path}, which is numbered as one of its shards "
            f"and alone has {shorten(own)!r}.",
            "Upload a whole index, or pass --ignore-index. If the file is not needed, --exclude it.",
            path=path,
        )


def _place_unindexed(
    plan: Plan, path: str, stored: StoredObject, header: Header | ModelstageError, homes: Mapping[str, str]
) -> None:
    usual, ignoring = _USUAL_SHARD.fullmatch(path), f"Ignoring {path}, which the index does not name."
    if isinstance(header, ModelstageError):
        if header.reason is Reason.PLACEHOLDER_FILE and not usual:
            raise header  # It is part of the repository, so the model may need it.
        plan.skipped[path] = LEFTOVER
        plan.warnings.append(f"{ignoring} {header.problem}")
        return
    # A side file may repeat some indexed tensors, such as the embeddings that a draft head shares.
    if usual or all(name in homes for name in header.names):
        plan.skipped[path] = LEFTOVER
        plan.warnings.append(f"{ignoring} It is left from another upload.")
        return
    plan.warnings.append(f"{path} is not in the index. It is loaded only by a model that asks for it.")
    if stored.size <= SMALL_WEIGHTS:
        plan.files[path] = stored
    else:
        plan.shards[path] = PlannedShard(stored, header, side=True)


def _check_ranks(headers: Mapping[str, Header]) -> None:
    """Names repeat across ranks, but each rank must be there and be consistent in itself."""
    by_rank: dict[tuple[int, int], dict[str, Header]] = defaultdict(dict)
    for path, header in headers.items():
        by_rank[rank_of(path) or (0, 0)][path] = header
    for parts in by_rank.values():
        assign_tensors(parts, {}, None)
        due = (re.sub(r"\d+(?=\.safetensors)", str(number), min(parts)) for number in range(len(parts)))
        if gap := next((path for path in due if path not in parts), None):
            raise ModelstageError(Reason.SHARD_MISSING, f"{gap} is missing.", "Upload it.", path=gap)
    stages, ranks = (max(numbers) + 1 for numbers in zip(*by_rank, strict=True))
    if len(by_rank) != stages * ranks:
        raise ModelstageError(
            Reason.SHARD_MISSING,
            f"The pre-sharded files cover {len(by_rank)} ranks, but are numbered for {stages * ranks}.",
            "Upload the files of every rank.",
        )
