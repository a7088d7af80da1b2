"""Turns everything that an engine names into the path of a checked, staged directory."""

import dataclasses
import os

from modelstage.integrity.demand import Demands, for_companions
from modelstage.options import Options, StrPath
from modelstage.proof import prove, report_small_files
from modelstage.staged import StagedModel, is_staged
from modelstage.staging.cache_dir import default_destination
from modelstage.staging.request import StageRequest, demands_of
from modelstage.staging.stage import stage_model
from modelstage.status.progress import Progress
from modelstage.stores.sources import is_uri, parse_location, parse_source
from modelstage.system.tasks import in_thread
from modelstage_vllm.engine.model_checks import check_kind, unverifiable
from modelstage_vllm.engine.wait_for_fetcher import wait_for_staged_model

# vLLM takes these in place of a draft model's name, and then loads none.
_DRAFT_METHODS = ("ngram", "[ngram]")


async def prepare_model(
    model: StrPath, options: Options, progress: Progress, *, wait: bool = True
) -> StagedModel:
    """Take what a fetcher stages there, or else stage it. Without `wait`, none is expected to begin."""
    if staged := await wait_for_staged_model(model, options, wait=wait):
        staged.manifest.check_pin(options.expect_revision, staged.path)
    else:
        request = StageRequest.for_model(parse_source(model), options)
        request = dataclasses.replace(request, stages=progress.snapshot().stages)
        staged = await stage_model(request, default_destination(request, options), progress)
    check_kind(staged, "model")
    await accept(staged, demands_of(options), options, progress)
    return staged


async def accept(staged: StagedModel, demands: Demands, options: Options, progress: Progress) -> None:
    """Before vLLM reads the directory, since that may run the model's code."""
    proof = await in_thread(lambda: prove(staged, demands, verify=options.verify != "off"))
    report_small_files(staged.manifest, proof, progress)


def all_demands(main: StagedModel, options: Options) -> Demands:
    """The server's own, and the fetcher's."""
    return tuple(dict.fromkeys((*demands_of(options), *main.manifest.demands)))


def was_fetched(given: StrPath, staged: StagedModel) -> bool:
    """Whether the user named the staged directory itself, which is then a fetcher's."""
    return parse_location(given).path == staged.path


async def prepare_companion(
    name: str, kind: str, main: StagedModel, options: Options, progress: Progress
) -> str:
    """The path for an adapter, a draft or a tokenizer. Hub names and folders pass, unless under a demand."""
    demands = for_companions(all_demands(main, options))
    folder = parse_location(name).path if is_uri(name) else name
    if folder and is_staged(folder):
        staged = await in_thread(lambda: StagedModel.open(folder))
    elif is_uri(name) or (demands and os.path.isdir(name)):
        request = StageRequest.for_source(parse_source(name), options, main.manifest.connection)
        request = dataclasses.replace(
            request,
            tokenizer=kind == "tokenizer",
            demands=demands,
            verify=request.verify or bool(demands),
            follows_main=True,
        )
        staged = await stage_model(request, default_destination(request, options, kind), progress)
    elif demands and name not in _DRAFT_METHODS:
        raise unverifiable(f"The {kind} {name!r}")
    else:
        return name
    check_kind(staged, kind)
    await accept(staged, demands, options, progress)
    return str(staged.path)
