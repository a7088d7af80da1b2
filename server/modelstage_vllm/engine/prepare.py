"""Turns everything that an engine names, by URI or as a staged directory, into checked local paths."""

import asyncio
import dataclasses
import os
import time
from pathlib import Path

from modelstage.api import default_destination
from modelstage.errors import ModelstageError, Reason
from modelstage.manifest import check_revision
from modelstage.model.paths import MANIFEST_NAME
from modelstage.model.skip_rules import Selection
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.staging.resolve import StageRequest
from modelstage.staging.stage import stage_model
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.s3.settings import resolve_connection
from modelstage.stores.s3.uri import is_uri, parse_source
from modelstage.system.files import try_lock
from modelstage.system.tasks import in_thread
from modelstage_vllm.engine.header_cache import open_cached
from modelstage_vllm.engine.model_checks import check_kind


async def prepare_model(model: str, options: Options, progress: Progress) -> StagedModel:
    """Stage a URI, or wait for the fetcher to publish in a directory."""
    if is_uri(model):
        request, connection = StageRequest.of(parse_source(model), options), resolve_connection(options)
        dest = default_destination(request.source, connection.endpoint, options)
        staged = await stage_model(request, dest, connection, options.timeout, progress)
    else:
        staged = await _published(Path(os.path.abspath(model)), options)
        check_revision(staged.revision, options.expect_revision, staged.path)
    check_kind(staged, "model")
    return staged


async def prepare_companion(
    name: str, kind: str, connection: Connection, options: Options, progress: Progress
) -> str:
    """The path for an adapter, a draft or a tokenizer. Hub names and plain directories pass as they are.

    It is looked for in the main model's store. The choice of files is the main model's alone.
    """
    if is_uri(name):
        plain = dataclasses.replace(options, include=(), exclude=(), weights="auto", ignore_index=False)
        request = StageRequest(
            source=parse_source(name),
            selection=Selection(),
            max_staged_size=options.max_staged_size,
            expect_revision=None,
            tokenizer=kind == "tokenizer",
        )
        dest = default_destination(request.source, connection.endpoint, plain, kind)
        staged = await stage_model(request, dest, connection, options.timeout, progress)
    elif os.path.exists(os.path.join(name, MANIFEST_NAME)):
        staged = await in_thread(lambda: StagedModel.open(name))
    else:
        return name
    check_kind(staged, kind)
    progress.staged(staged.manifest)
    return str(staged.path)


async def _published(folder: Path, options: Options) -> StagedModel:
    deadline = time.monotonic() + options.timeout
    announced = False
    while True:
        try:
            return await in_thread(lambda: open_cached(folder, options.state_dir))
        except ModelstageError as error:
            if error.reason is not Reason.NOT_STAGED:
                raise
            if _being_staged(folder):
                deadline = time.monotonic() + options.timeout  # The fetcher has a timeout of its own.
            elif time.monotonic() > deadline:
                raise
        if not announced:
            log.info("waiting_for_manifest", dest=folder)
        announced = True
        await asyncio.sleep(0.1)


def _being_staged(folder: Path) -> bool:
    try:
        with try_lock(folder, shared=True) as quiet:
            return not quiet
    except OSError:
        return False
