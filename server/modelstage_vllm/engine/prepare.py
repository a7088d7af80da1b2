"""Turns everything that an engine names into a staged, proved directory."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from modelstage import __version__
from modelstage.model.layout import Role
from modelstage.options import Options, StrPath
from modelstage.policy import Policy
from modelstage.proof import Proof
from modelstage.staged import StagedModel, is_staged
from modelstage.staging.cache_dir import default_destination
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import accept, obtain
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.sources import is_uri, parse_location, parse_source
from modelstage_vllm.engine.model_checks import check_kind, check_prompts, unverifiable
from modelstage_vllm.engine.setup import server_policy
from modelstage_vllm.engine.wait_for_fetcher import wait_for_staged_model

# vLLM takes these in place of a draft model's name, and then loads none.
_DRAFT_METHODS = ("ngram", "[ngram]")


async def prepare_model(model: StrPath, options: Options, progress: Progress, *, wait: bool = True) -> Proof:
    """Take what a fetcher stages there, or else stage it. Without `wait`, none is expected to begin."""
    policy = server_policy(options)
    if staged := await wait_for_staged_model(model, options, wait=wait):
        if staged.manifest.release != __version__:
            log.warning(
                "release_mismatch",
                message=f"{staged.path} was staged by modelstage {staged.manifest.release}, and this is "
                f"{__version__}. Use one release for the fetcher and the server.",
            )
        proof = await accept(staged, policy, progress)
    else:
        request = StageRequest.for_model(parse_source(model), options)
        request = dataclasses.replace(request, policy=policy, stages=progress.snapshot().stages)
        proof = await obtain(request, default_destination(request, options), progress)
    check_kind(proof.staged, "model")
    return proof


def check_tokenizer(main: Proof, setting: Callable[[str], Any]) -> None:
    """Once the companions are staged. `setting` gives an engine argument by its name."""
    if not (given := setting("tokenizer")):
        check_prompts(main.staged, setting)
    else:
        check_prompts(StagedModel.open(given) if is_staged(given) else None, setting)


def was_fetched(given: StrPath, staged: StagedModel) -> bool:
    """Whether the user named the staged directory itself, which is then a fetcher's."""
    return parse_location(given).path == staged.path


async def prepare_companion(name: str, role: Role, main: Proof, options: Options, progress: Progress) -> str:
    """The path for an adapter, a draft or a tokenizer. Hub names and folders pass, unless under a demand."""
    policy = main.policy.for_companion()
    if is_uri(name) or is_staged(name) or (policy.demands and os.path.isdir(name)):
        connection = main.staged.manifest.connection
        return str((await stage_companion(name, role, policy, options, progress, connection)).path)
    if policy.demands and name not in _DRAFT_METHODS:
        raise unverifiable(f"The {role} {name!r}")
    return name


async def stage_companion(
    given: StrPath,
    role: Role,
    policy: Policy,
    options: Options,
    progress: Progress,
    connection: Connection | None,
) -> StagedModel:
    """`connection` is the main model's, where there is one."""
    request = StageRequest.for_source(parse_source(given), policy, options, connection)
    request = dataclasses.replace(request, role=role, follows_main=True)
    if (folder := request.source.path) and is_staged(folder):
        proof = await obtain(request, folder, progress, fetched=True)
    else:
        proof = await obtain(request, default_destination(request, options, role), progress)
    check_kind(proof.staged, role)
    return proof.staged
