"""Delivers every wanted tensor of one revision, verified and in file order, or raises a named failure."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

from modelstage.errors import ModelstageError
from modelstage.manifest import Manifest
from modelstage.proof import Proof, prove, report_small_files
from modelstage.staged import ShardRead, StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import NO_CHECK, Verified
from modelstage.status.summary import Integrity
from modelstage.stores.factory import open_store
from modelstage.system.resources import usable_cores
from modelstage.system.tasks import BackgroundLoop
from modelstage_vllm.streaming.expectations import Expectations, expect, store_checks
from modelstage_vllm.streaming.repair import Delivery, Repair
from modelstage_vllm.streaming.resumable_reader import ResumableReader
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import Span, spans_of
from modelstage_vllm.streaming.tensors import check_layouts, copy_limit, tensors_in
from modelstage_vllm.streaming.tuning import span_limit
from modelstage_vllm.streaming.verifier import Verifier

Tensors = Generator[tuple[str, Any], None, None]
Again = Callable[[str, ModelstageError], contextlib.AbstractContextManager[None]]
"""Surrounds the second delivery of a tensor that was damaged. It raises if the consumer cannot take that."""

_MAX_HASHING_THREADS = 8


def stream_model(
    staged: StagedModel, settings: StreamSettings | None = None, progress: Progress | None = None
) -> Tensors:
    settings = settings or StreamSettings()
    proof = prove(staged, settings.demands, verify=settings.verify)
    reads = (proof.staged if proof else staged).reads()
    return stream_tensors(staged.manifest, reads, settings, progress or Progress(), proof)


def stream_tensors(
    manifest: Manifest,
    reads: list[ShardRead],
    settings: StreamSettings,
    progress: Progress,
    proof: Proof | None = None,
    again: Again = lambda *_: contextlib.nullcontext(),
) -> Tensors:
    """Nothing is known to be right until this is exhausted. Without a `proof`, nothing is verified."""
    for read in reads:
        check_layouts(read.tensors)  # Before anything is read.
    settings = dataclasses.replace(settings, demands=proof.evidence.demands if proof else ())
    if settings.distributed and proof and proof.evidence.method == "signature":
        log.warning("distributed_off", why="a signature without a digest list needs each shard in order")
        settings = dataclasses.replace(settings, distributed=False)
    files = report_small_files(manifest, proof, progress)
    weights = Verified(files.revision, files.digest, files.signer) if proof else Verified(files.revision)
    store = open_store(manifest.location, manifest.connection, settings.timeout, progress)
    with contextlib.closing(BackgroundLoop(store)) as loop:
        expectations: Expectations = {}
        if proof and (settings.device == "cpu" or settings.demands):
            crcs = loop.submit(store_checks(store, proof, reads)).result()
            reads, expectations = expect(proof, reads, crcs, span_limit())
        spans = list(spans_of(reads, span_limit()))
        with progress.loading(settings.rank, settings.local_ranks, sum(span.size for span in spans)):
            reader = ResumableReader(store, loop, manifest.source, spans, settings, progress)
            with contextlib.closing(reader.run()) as source:
                if proof and expectations:
                    threads = min(_MAX_HASHING_THREADS, max(2, usable_cores() // settings.local_ranks))
                    verifier = Verifier(expectations, Repair(store, loop, proof.evidence), weights, threads)
                    deliveries = verifier.run(source)
                else:
                    deliveries = _unverified(source, weights)
                with contextlib.closing(deliveries):
                    yield from _tensors(deliveries, copy_limit(spans), settings, progress, again)
            progress.verified_weights(manifest.source, weights)
    log.info("loaded", rank=settings.rank, **vars(Integrity.of(manifest.source, files, weights)))


def _unverified(source: Iterator[tuple[Span, Any]], result: Verified) -> Generator[Delivery, None, None]:
    for span, data in source:
        result.add(NO_CHECK, span.size)
        yield Delivery(span, data)
        del data


def _tensors(
    deliveries: Iterator[Delivery],
    copy_below: int,
    settings: StreamSettings,
    progress: Progress,
    again: Again,
) -> Tensors:
    for span, data, damage in deliveries:
        if not damage:
            position = None if settings.distributed else (span.stored.key, span.offset + span.size)
            progress.delivered(span.size, span.buffered, position)
        if settings.destination:
            data = data.to(settings.destination)
        tensors = tensors_in(span, data, copy_below if data.is_cpu else 0)
        del data
        if not damage:
            yield from tensors
            continue
        for name, tensor in tensors:
            with again(name, damage):
                yield name, tensor
