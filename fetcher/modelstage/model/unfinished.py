"""Refuses a model whose download or upload is unfinished, although its names and sizes may all be right."""

import itertools
import math
import re

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.listing import Listing
from modelstage.model.paths import folders_of
from modelstage.model.plan import LEFTOVER, Plan
from modelstage.model.shard_names import set_of, variants_by_name
from modelstage.model.skip_rules import CONTROL_FILE, Selection, download_of, tool_folder
from modelstage.model.vllm_files import is_standard_vocabulary, is_template, may_be_read

_PAUSE = 3600  # One upload may pause for so long, on top of the time that its bytes take on a slow line.
_QUIET = 900  # An overwrite is over when nothing changes for so long, on top of a shard's usual time.
_SLOW_LINE, _USUAL_LINE = 1e6, 5e6  # In bytes a second.
_OUT_OF_STEP = 10  # A slow upload has many long gaps. An overwrite has one that is this many times the rest.
_LONGEST_GAP = 3 * 86400
_SNAPSHOT = re.compile(r"(^|/)snapshots/[0-9a-f]{40}/")  # A Hub cache shares shards between revisions.


def unfinished_files(listing: Listing, selection: Selection) -> dict[str, str]:
    """Each file that is not whole or not there yet, with the file that shows it."""
    found = {}
    for path in listing.objects:
        if (target := download_of(path)) and not selection.excludes(path) and not tool_folder(path):
            filled = target in listing.objects and listing.objects[target].size
            skipped = selection.skips_file(target, 0, beside_safetensors=True)
            if not skipped and (CONTROL_FILE.fullmatch(path) or not filled):
                found[target] = path
    return found


def check_finished(plan: Plan, unfinished: dict[str, str], *, indexed: bool) -> list[str]:
    """Raises for a file that the model has or needs. Returns warnings for those that it might."""
    objects, warnings = plan.objects, []
    variants = set(variants_by_name(objects.keys() | unfinished.keys()))
    sets = set() if indexed else set(filter(None, map(set_of, plan.shards)))
    for path, trace in unfinished.items():
        if path not in objects and (path in variants or plan.skipped.keys() & {path, *folders_of(path)}):
            continue
        if is_standard_vocabulary(path) or path == "vocab.json":
            needed = "tokenizer.json" not in objects
        else:
            needed = may_be_read(path) or is_template(path)
        if set_of(path) in sets or path in objects or needed:
            raise unfinished_download(path, trace)
        warnings.append(f"{trace} suggests that the download of {path} was not finished.")
    return warnings


def unfinished_download(path: str, trace: str) -> ModelstageError:
    return ModelstageError(
        Reason.DOWNLOAD_UNFINISHED,
        f"{trace} shows that the download of {path} was not finished.",
        f"Finish the download and upload the file again. Then delete {trace}, or --exclude it.",
        path=path,
    )


def overwrite_under_way(plan: Plan, listing: Listing, now: float, revision: str) -> ModelstageError | None:
    """By the shards' ages, as two saves of one model have the same names and headers, and sound checksums."""
    shards = {path: shard.stored for path, shard in plan.main_shards.items()}
    if any(not stored.modified or _SNAPSHOT.search(stored.key) for stored in shards.values()):
        return None
    saved = max((stored.modified for stored in shards.values()), default=0)
    path = "model.safetensors"
    if plan.skipped.get(path) == LEFTOVER and listing.objects[path].modified > saved + _PAUSE:
        problem = f"{path} is newer than the shards that the index names, so the folder holds two saves."
        raise ModelstageError(Reason.MODEL_AMBIGUOUS, problem, "Delete or --exclude one of them.")
    # A file that is not numbered like the rest, such as a draft, may well be added later.
    paths = [path for path in shards if set_of(path)] or [path for path in shards if re.search(r"\d", path)]
    paths.sort(key=lambda path: shards[path].modified)
    if len(paths) < 2:
        return None
    times, sizes = [shards[path].modified for path in paths], [shards[path].size for path in paths]
    gap, old = max((after - before, n) for n, (before, after) in enumerate(itertools.pairwise(times), 1))
    usual_gap = (times[-1] - times[0] - gap) / max(1, len(times) - 2)
    if gap <= max(_PAUSE + sum(sizes[old:]) / _SLOW_LINE, min(_OUT_OF_STEP * usual_gap, _LONGEST_GAP)):
        return None
    ages = f"{abbreviate(paths[old:], 2)} changed {gap / 3600:,.0f} hours after {abbreviate(paths[:old], 2)}"
    if (left := times[-1] + _QUIET + max(sizes) / _USUAL_LINE - now) <= 0:
        plan.warnings.append(f"{ages}. Make sure that they are of one model.")
        return None
    return ModelstageError(
        Reason.UPLOAD_UNFINISHED,
        f"There is no digest list, and the model may be half overwritten: {ages}.",
        f"Let the upload finish. If only those were meant to change, try again in {math.ceil(left / 60)} "
        f"min, or load it with --expect-revision {revision[:16]}.",
    )
