"""`modelstage prefetch`: fills the node cache, so that a later start needs nothing from the store."""

import asyncio
import collections
import contextlib
import functools
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from modelstage.commands.fetch import SIDECAR_ADDRESS
from modelstage.commands.lifecycle import exit_now, run_command
from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.integrity.evidence import no_evidence
from modelstage.options import Options
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.layout import Piece, cut
from modelstage.pieces.outage import keep_copy
from modelstage.pieces.shard_fill import FillWorkers, ShardFill
from modelstage.proof import Proof, prove, report_small_files
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import open_cache, stage_model
from modelstage.status.logs import log, screen
from modelstage.status.monitor import monitored
from modelstage.status.progress import Progress
from modelstage.status.progress_bar import Bar, Describe, progress_bar
from modelstage.status.records import NO_CHECK, Verified
from modelstage.stores.sources import parse_source
from modelstage.system.files import remove_abandoned, temporary_folder
from modelstage.system.sizes import format_size
from modelstage.system.tasks import gather_or_cancel, in_thread

_SCRATCH_PREFIX = "modelstage-prefetch-"


def prefetch(sources: tuple[str, ...], options: Options) -> NoReturn:
    if not (sources and options.node_cache):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"prefetch needs {'--node-cache' if sources else 'a source'}.",
            "For example: modelstage prefetch s3://bucket/model --node-cache /mnt/node-cache",
        )
    locations = dict.fromkeys(map(parse_source, sources))
    if folder := next((location for location in locations if location.path), None):
        raise ModelstageError(
            Reason.BAD_SOURCE, f"{folder} is a folder, which is read in place.", "Name an s3:// URI."
        )
    # This also imports the store's client, before the workers are forked.
    requests = [StageRequest.for_model(each, options, main=n == 0) for n, each in enumerate(locations)]
    workers, progress = FillWorkers(options.node_cache, options.timeout), Progress()
    progress.enter("starting")
    work = _run(requests, workers, options, progress)
    exit_now(run_command(work, options, progress, clean_exit=options.sidecar))


async def _run(
    requests: list[StageRequest], workers: FillWorkers, options: Options, progress: Progress
) -> int:
    async with monitored(progress, options.listen or (SIDECAR_ADDRESS if options.sidecar else None)):
        # It stays open, so that no model is evicted for a later one, or while a sidecar is ready.
        with open_cache(requests[0]) as cache:
            with contextlib.closing(workers), contextlib.ExitStack() as cleanup:
                _check_writable(cache)
                with volume_errors(Path("/tmp")):
                    remove_abandoned(Path(tempfile.gettempdir()), _SCRATCH_PREFIX)
                    scratch = cleanup.enter_context(temporary_folder(None, _SCRATCH_PREFIX))
                proofs = await gather_or_cancel(
                    _prove(request, scratch / str(n), progress) for n, request in enumerate(requests)
                )
                for proof in proofs:
                    await _fill(proof, cache, workers, progress)
            for proof in proofs:  # Only now, because this makes a sidecar ready.
                report_small_files(proof.staged.manifest, proof, progress)
            progress.enter("staged")
            if options.sidecar:
                await asyncio.Event().wait()
    return 0


async def _prove(request: StageRequest, dest: Path, progress: Progress) -> Proof:
    staged = await stage_model(request, dest, progress)
    return await in_thread(lambda: prove(staged, request.policy))


async def _fill(proof: Proof, cache: NodeCache, workers: FillWorkers, progress: Progress) -> None:
    staged, manifest = proof.staged, proof.staged.manifest
    paths = sorted(manifest.shards, key=lambda path: manifest.shards[path].side)
    shards = await in_thread(lambda: {path: cut(proof, path) for path in paths})
    with volume_errors(cache.path.parent):
        has_copy = await in_thread(lambda: keep_copy(cache, staged))
    await in_thread(lambda: cache.admit(list(shards.values())))
    _check_writable(cache)
    taken = {path: list(itertools.takewhile(cache.takes, pieces)) for path, pieces in shards.items()}
    total, fitting = (sum(p.size for each in them.values() for p in each) for them in (shards, taken))
    log.info("prefetching", source=manifest.source, bytes=fitting, processes=workers.count)
    result = Verified(manifest.revision, manifest.digest, manifest.signer)
    # The largest first, so that no worker is left alone with one at the end.
    queue, fetched = collections.deque(sorted(taken, key=lambda path: -manifest.shards[path].size)), 0
    offline = progress.snapshot().outage

    async def work() -> None:
        nonlocal fetched
        while queue:
            path = queue.popleft()
            shard = await in_thread(functools.partial(_job, proof, path, taken[path], offline))
            size, check = await workers.fill(manifest, shard)
            if proof.policy.demands and not check and taken[path] == shards[path]:
                raise no_evidence([path])  # As a load would.
            fetched += size
            progress.fetched(size)
            result.add(check or NO_CHECK, sum(piece.size for piece in shard.pieces))
            log.info("shard_prefetched", path=path, cached_bytes=sum(result.bytes_by_check.values()))

    async with progress_bar(_filling(cache, [piece for pieces in taken.values() for piece in pieces])):
        await gather_or_cancel(work() for _ in range(workers.count))
    if fitting < total or not has_copy:
        raise ModelstageError(
            Reason.VOLUME_FULL,
            f"The node cache at {cache.path.parent} has no room for all of {manifest.source}. "
            f"It holds {format_size(fitting)} of its {format_size(total)} of weights.",
            "Raise --node-cache-size, enlarge the volume, or prefetch fewer models. "
            "What is in use is not evicted, and without a size, a fifth of the volume stays free.",
        )
    progress.verified_weights(manifest.source, result)
    line = {"source": manifest.source, "revision": manifest.revision}
    line |= {"digest": manifest.digest} if manifest.digest else {}
    unverified = result.bytes_by_check.get(NO_CHECK, 0)
    counts = {"bytes": total, "fetched_bytes": fetched, "verified_bytes": total - unverified}
    screen.print_result(json.dumps(line | counts))


def _filling(cache: NodeCache, pieces: list[Piece]) -> Describe:
    """By what the cache holds, since a worker reports only whole shards."""
    total, began, missing = sum(piece.size for piece in pieces), time.monotonic(), pieces

    @functools.lru_cache(maxsize=1)
    def held(second: int) -> int:
        """Counted once a second: a large model has tens of thousands of pieces."""
        nonlocal missing
        missing = [piece for piece in missing if not cache.has(piece)]
        return total - sum(piece.size for piece in missing)

    had = functools.cache(lambda: held(0))  # Only where a bar is drawn.

    def describe() -> Bar:
        before, done = had(), held(int(time.monotonic() - began))
        return Bar.of_bytes("prefetching", done, total, began=began, had=before)

    return describe


def _job(proof: Proof, path: str, pieces: list[Piece], offline: bool) -> ShardFill:
    stored, found = proof.staged.manifest.shards[path].stored, proof.evidence
    return ShardFill(
        path=path,
        stored=stored,
        header=proof.staged.content(path),
        pieces=pieces,
        checks=found.part_checks(path, stored.size),
        evidence=found.for_messages(),
        offline=offline,
        wants_checksum=proof.policy.verify and not found.method,
    )


def _check_writable(cache: NodeCache) -> None:
    with volume_errors(cache.path.parent):
        if cache.failure:
            raise cache.failure
