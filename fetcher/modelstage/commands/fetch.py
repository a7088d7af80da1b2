"""`modelstage fetch`, as an init container or as a sidecar."""

import asyncio
import json
from pathlib import Path
from typing import NoReturn

from modelstage.commands.lifecycle import exit_now, run_command
from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.pieces.head_start import run_head_start
from modelstage.proof import report_small_files
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest, find_staged_model
from modelstage.staging.stage import stage_model
from modelstage.status.logs import log, screen
from modelstage.status.monitor import monitored
from modelstage.status.progress import Progress
from modelstage.status.records import FETCHER, read_records
from modelstage.stores.factory import store_class
from modelstage.stores.location import Location
from modelstage.stores.sources import parse_source
from modelstage.system.tasks import gather_or_cancel, in_thread

SIDECAR_ADDRESS = ("", 9400)


def fetch(arguments: tuple[str, ...], options: Options) -> NoReturn:
    pairs = _pairs(arguments)
    earlier = read_records(options.state_dir).get(FETCHER)
    progress = Progress(options.state_dir, FETCHER)
    if earlier:
        # A sidecar's restart does not rewrite how the pod started.
        progress.inherit(earlier, phases=earlier.staged and options.sidecar)
    progress.enter("starting")
    exit_now(run_command(_run(pairs, options, progress), options, progress, clean_exit=options.sidecar))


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
        await in_thread(lambda: [store_class(source) for source, _ in pairs])
        models = await gather_or_cancel(
            _stage(source, dest, options, progress, first=number == 0)
            for number, (source, dest) in enumerate(pairs)
        )
        for model in models:
            report_small_files(model.manifest, None, progress)
        progress.enter("staged")
        for model in models:
            result = {"source": model.manifest.source, "dest": str(model.path), "revision": model.revision}
            screen.print_result(json.dumps(result | ({"digest": model.digest} if model.digest else {})))
        if options.sidecar:
            await run_head_start(models[0], options, progress)
            await asyncio.Event().wait()
    return 0


async def _stage(
    source: Location, dest: Path, options: Options, progress: Progress, *, first: bool
) -> StagedModel:
    request = StageRequest.for_model(source, options, main=first)
    # vLLM may be running on a sidecar's files, and the store may be down: neither may disturb the other.
    if options.sidecar and (model := await in_thread(lambda: find_staged_model(request, dest))):
        log.info("adopted", source=model.manifest.source, dest=dest, revision=model.revision)
        return model
    return await stage_model(request, dest, progress)
