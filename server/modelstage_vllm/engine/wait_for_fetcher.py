"""Tells a fetcher's directory from a folder that holds a model, and waits for the fetcher to fill it."""

import asyncio
import os
import time
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.model.layout import is_weights
from modelstage.model.paths import JOURNAL
from modelstage.options import Options, StrPath
from modelstage.policy import Policy
from modelstage.staged import StagedModel, is_staged
from modelstage.staging.causes import no_model
from modelstage.staging.request import StageRequest
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.retry import call_with_deadline
from modelstage.stores.sources import is_hub_name, is_uri, parse_location, parse_source
from modelstage.system.files import try_lock
from modelstage.system.tasks import in_thread
from modelstage_vllm.engine.header_cache import open_cached


async def wait_for_staged_model(model: StrPath, options: Options, *, wait: bool) -> StagedModel | None:
    """None if `model` is a source to stage. That is decided once, so a folder is never taken half copied."""
    location = parse_location(model)
    if (folder := location.path) is None:
        return None
    may_wait = wait and not is_uri(model) and not is_hub_name(model)
    # In this order, because a fetcher writes its journal before it moves the first file in.
    empty, has_fetcher = await call_with_deadline(
        lambda: (_lacks_weights(folder), _shows_a_fetcher(folder)), location, options.timeout
    )
    if not (has_fetcher or (empty and may_wait)):
        return None
    deadline = time.monotonic() + options.timeout
    announced = False
    while True:
        try:
            return await in_thread(lambda: open_cached(folder, options.state_dir))
        except ModelstageError as error:
            if error.reason is not Reason.NOT_STAGED:
                raise
            missing = error
        if not announced:
            cause = await _explain(missing, model, options)
            plan = f"Waiting up to {options.timeout:.0f} s for a fetcher to stage a model there."
            log.info(
                "waiting_for_manifest", dest=folder, message=f"{cause.problem} {plan}", otherwise=cause.remedy
            )
            announced = True
        if _is_locked(folder):
            deadline = time.monotonic() + options.timeout  # The fetcher has a timeout of its own.
        elif time.monotonic() > deadline:
            cause = await _explain(missing, model, options)
            problem = f"{cause.problem} No fetcher staged a model there in {options.timeout:.0f} s."
            raise missing.replace(problem, cause.remedy)
        await asyncio.sleep(0.1)


def _lacks_weights(folder: Path) -> bool:
    try:
        return not any(map(is_weights, os.listdir(folder)))
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # The store names any other fault.


def _shows_a_fetcher(folder: Path) -> bool:
    return is_staged(folder) or os.path.lexists(folder / JOURNAL) or _is_locked(folder)


def _is_locked(folder: Path) -> bool:
    try:
        with try_lock(folder, shared=True) as quiet:
            return not quiet
    except OSError:
        return False


async def _explain(missing: ModelstageError, model: StrPath, options: Options) -> ModelstageError:
    try:
        request = StageRequest.for_source(parse_source(model), Policy(), options)
    except ModelstageError as error:
        return error
    if (folder := request.source.path) and _shows_a_fetcher(folder):
        return missing
    if folder and not _lacks_weights(folder):
        return missing.replace(
            f"Weights have appeared in {folder}.", "Start again once their copy is complete."
        )
    async with request.open_store(Progress()) as store:
        return await no_model(store, request.source)
