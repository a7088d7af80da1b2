"""Refuses a model that was uploaded while it was still being downloaded. Its sizes may all be right."""

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import Listing
from modelstage.model.litter import CONTROL_FILE, download_of, tool_folder
from modelstage.model.paths import folders_of
from modelstage.model.plan import Plan
from modelstage.model.shard_numbers import set_of
from modelstage.model.skip_rules import Selection
from modelstage.model.text_files import is_standard_vocabulary, is_template
from modelstage.model.variants import variants_by_name
from modelstage.model.vllm_files import may_be_read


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
