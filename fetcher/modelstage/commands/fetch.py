"""`modelstage fetch`, as an init container or as a sidecar."""

import asyncio
import importlib
import json
from pathlib import Path
from typing import NoReturn

from modelstage.commands.lifecycle import exit_now, run_command, until_signalled
from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.status.monitor import monitored
from modelstage.status.progress import Progress
from modelstage.status.records import FETCHER, read_records
from modelstage.stores.s3.uri import Location, parse_source
from modelstage.system.tasks import gather_or_cancel, in_thread

SIDECAR_ADDRESS = ("", 9400)


def fetch(arguments: tuple[str, ...], options: Options) -> NoReturn:
    pairs = _pairs(arguments)
    earlier = read_records(options.state_dir).get(FETCHER)
    progress = Progress(options.state_dir, FETCHER)
    if earlier:
        progress.inherit(earlier)
        if earlier.staged and options.sidecar:
            progress.record.phases = earlier.phases  # A restart does not rewrite how the pod started.
    progress.enter("starting")
    work = until_signalled(_run(pairs, options, progress), clean_exit=options.sidecar)
    exit_now(run_command(work, options, progress))


def _pairs(arguments: tuple[str, ...]) -> list[tuple[Location, Path]]:
    if not arguments or len(arguments) % 2:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"fetch takes SRC DEST pairs, and got {len(arguments)} arguments.",
            "For example: modelstage fetch s3://bucket/model /mnt/models",
        )
    sources = [parse_source(text) for text in arguments[::2]]
    folders = [Path(text).resolve() for text in arguments[1::2]]
    for text, folder in zip(arguments[1::2], folders, strict=True):
        if not text.strip() or "://" in text or folders.count(folder) > 1:
            raise ModelstageError(
                Reason.BAD_SETTING,
                f"{text!r} cannot be a destination.",
                "Give each source its own directory.",
            )
    return list(zip(sources, folders, strict=True))


async def _run(pairs: list[tuple[Location, Path]], options: Options, progress: Progress) -> int:
    async with monitored(progress, options.listen or (SIDECAR_ADDRESS if options.sidecar else None)):
        # The S3 client is slow to import, and the routes must answer meanwhile.
        await in_thread(lambda: importlib.import_module("modelstage.staging.stage"))
        from modelstage.pieces.head_start import run_head_start

        models = await gather_or_cancel(
            _stage(source, dest, options, progress, first=number == 0)
            for number, (source, dest) in enumerate(pairs)
        )
        progress.staged(*(model.manifest for model in models))
        progress.enter("staged")
        for model in models:
            result = {"source": model.manifest.source, "dest": str(model.path), "revision": model.revision}
            print(json.dumps(result), flush=True)
        if options.sidecar:
            await run_head_start(models[0], options, progress)
            await asyncio.Event().wait()
    return 0


async def _stage(
    source: Location, dest: Path, options: Options, progress: Progress, *, first: bool
) -> StagedModel:
    from modelstage.staging.resolve import StageRequest
    from modelstage.staging.stage import stage_model
    from modelstage.stores.s3.settings import resolve_connection

    request, connection = StageRequest.of(source, options, pinned=first), resolve_connection(options)
    if options.sidecar:
        # vLLM may be running on these files, and the store may be down: neither may disturb the other.
        try:
            model = await in_thread(lambda: StagedModel.open(dest))
        except ModelstageError:
            pass
        else:
            if request.is_met_by(model.manifest) and connection.has_settings_of(model.manifest.connection):
                log.info("adopted", source=model.manifest.source, dest=dest, revision=model.revision)
                return model
    return await stage_model(request, dest, connection, options.timeout, progress)
