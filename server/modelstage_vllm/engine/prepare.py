"""Turns everything that an engine names into the path of a checked, staged directory."""

import dataclasses

from modelstage.options import Options, StrPath
from modelstage.staged import StagedModel, is_staged
from modelstage.staging.cache_dir import default_destination
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import stage_model
from modelstage.status.progress import Progress
from modelstage.stores.sources import is_uri, parse_location, parse_source
from modelstage.system.tasks import in_thread
from modelstage_vllm.engine.model_checks import check_kind
from modelstage_vllm.engine.wait_for_fetcher import wait_for_staged_model


async def prepare_model(
    model: StrPath, options: Options, progress: Progress, *, wait: bool = True
) -> StagedModel:
    """Take what a fetcher stages there, or else stage it. Without `wait`, none is expected to begin."""
    if staged := await wait_for_staged_model(model, options, wait=wait):
        staged.manifest.check_pin(options.expect_revision, staged.path)
    else:
        request = StageRequest.for_model(parse_source(model), options)
        staged = await stage_model(request, default_destination(request, options), progress)
    check_kind(staged, "model")
    return staged


def was_fetched(given: StrPath, staged: StagedModel) -> bool:
    """Whether the user named the staged directory itself, which is then a fetcher's."""
    return parse_location(given).path == staged.path


async def prepare_companion(
    name: str, kind: str, main: StagedModel, options: Options, progress: Progress
) -> str:
    """The path for an adapter, a draft or a tokenizer. Hub names and plain folders pass as they are."""
    folder = parse_location(name).path if is_uri(name) else name
    if folder and is_staged(folder):
        staged = await in_thread(lambda: StagedModel.open(folder))
    elif is_uri(name):
        request = StageRequest.for_source(parse_source(name), options, main.manifest.connection)
        request = dataclasses.replace(request, tokenizer=kind == "tokenizer")
        staged = await stage_model(request, default_destination(request, options, kind), progress)
    else:
        return name
    check_kind(staged, kind)
    progress.staged(staged.manifest.source, staged.revision)
    return str(staged.path)
