"""Delivers every wanted tensor of one revision, verified and in file order, or raises a named failure."""

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from runai_model_streamer.safetensors_streamer.safetensors_pytorch import safetensors_to_torch_dtype

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import CRCS, Check
from modelstage.integrity.evidence import Evidence
from modelstage.model.headers import Tensor
from modelstage.model.listing import StoredObject
from modelstage.pieces.outage import keep_checksum, kept_checksum, outage_cause, report_outage
from modelstage.proof import Proof, prove, report_small_files
from modelstage.staged import Manifest, ShardRead, StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Verified
from modelstage.status.summary import Integrity
from modelstage.stores.factory import open_store
from modelstage.stores.interface import Store
from modelstage.system.resources import usable_cores
from modelstage.system.sizes import MIB
from modelstage.system.tasks import BackgroundLoop
from modelstage_vllm.streaming.piece_reader import PieceReader
from modelstage_vllm.streaming.reading import Node, Reading, open_node
from modelstage_vllm.streaming.runai import read_directly
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import Expectations, Span, expect, spans_of, store_checks
from modelstage_vllm.streaming.stalls import Arrivals
from modelstage_vllm.streaming.tuning import span_limit
from modelstage_vllm.streaming.verifier import Delivery, Repair, Verifier

_PACKED = "F4"  # torch holds these in pairs along the last axis.
_DEVICE_ALIGNMENT = 256  # What kernels may expect of a tensor that a model keeps.
# The most of the stream's bytes to copy, in any tensors and in small ones. More would slow a fast link.
_COPIED_SHARE, _SMALL_SHARE, _SMALL = 1 / 32, 1 / 4, MIB
Tensors = Generator[tuple[str, Any], None, None]
Again = Callable[[str, ModelstageError], contextlib.AbstractContextManager[None]]
"""Surrounds the second delivery of a tensor that was damaged. It raises if the consumer cannot take that."""

_MAX_HASHING_THREADS = 8


def _check_layouts(tensors: list[Tensor]) -> None:
    for name, dtype, shape, _, _ in tensors:
        if dtype not in safetensors_to_torch_dtype or (dtype == _PACKED and shape and shape[-1] % 2):
            raise ModelstageError(
                Reason.WRONG_KIND,
                f"torch {torch.__version__} cannot hold {name!r}: {dtype}, {list(shape)}.",
                "Use a checkpoint in a dtype that this vLLM supports.",
            )


def _copy_limit(spans: list[Span]) -> int:
    """Tensors below this size get memory of their own.

    A view keeps a whole slot of the ring alive. Models hold on to small tensors, such as norms and scales,
    and those are cheap to copy.
    """
    sizes = sorted(tensor.size for span in spans for tensor in span.tensors if tensor.dtype) or [0]
    totals = list(itertools.accumulate(sizes))

    def first_past(share: float) -> int:
        return sizes[bisect.bisect(totals, totals[-1] * share, hi=len(sizes) - 1)]

    return max(first_past(_COPIED_SHARE), min(_SMALL, first_past(_SMALL_SHARE)))


def _tensors_in(span: Span, data: Any, copy_below: int = 0) -> Iterator[tuple[str, Any]]:
    """Views of the bytes, but for small and unaligned tensors. This runs for each, so it does little."""
    parts = data.split_with_sizes([tensor.size for tensor in span.tensors])
    address, position, least = data.data_ptr(), data.storage_offset(), 1 if data.is_cpu else _DEVICE_ALIGNMENT
    for (name, kind, shape, offset, size), part in zip(span.tensors, parts, strict=True):
        if not kind:  # A filler.
            continue
        dtype, at = safetensors_to_torch_dtype[kind], offset - span.offset
        if kind == _PACKED and shape:
            shape = (*shape[:-1], shape[-1] // 2)
        if not size:
            yield name, torch.empty(shape, dtype=dtype, device=data.device)
            continue
        # Files need not align their tensors.
        unaligned = (address + at) % max(least, dtype.itemsize) or (position + at) % dtype.itemsize
        if size < copy_below or unaligned:
            part = part.clone()
        yield name, part.view(dtype).view(shape)


def stream_model(
    staged: StagedModel, settings: StreamSettings | None = None, progress: Progress | None = None
) -> Tensors:
    settings = settings or StreamSettings()
    proof = prove(staged, settings.policy)
    staged, progress = proof.staged, progress or Progress()
    return stream_tensors(staged.manifest, staged.reads(), settings, progress, proof, staged=staged)


def stream_tensors(
    manifest: Manifest,
    reads: list[ShardRead],
    settings: StreamSettings,
    progress: Progress,
    proof: Proof | None = None,
    again: Again = lambda *_: contextlib.nullcontext(),
    *,
    staged: StagedModel | None = None,
) -> Tensors:
    """Nothing is known to be right until this is exhausted.

    Without a `proof` nothing is verified, and without the `staged` headers no piece is used.
    """
    for read in reads:
        _check_layouts(read.tensors)  # Before anything is read.
    if proof:
        settings = dataclasses.replace(settings, policy=proof.policy)
        proof = proof if proof.policy.verify else None
    files = report_small_files(manifest, proof, progress)
    weights = Verified(files.revision, files.digest, files.signer) if proof else Verified(files.revision)
    store = open_store(manifest.location, manifest.connection, settings.timeout, progress)
    with contextlib.closing(BackgroundLoop(store)) as loop, open_node(staged, reads, settings) as node:
        offline = False
        if node:
            settings = dataclasses.replace(settings, device="cpu")
            offline = _goes_on_offline(node, reads, store, loop, manifest.source, proof)
        expectations: Expectations = {}
        if proof and (settings.device == "cpu" or settings.policy.demands):
            crcs = _store_checks(node, reads, store, loop, proof, offline)
            reads, expectations = expect(proof, reads, crcs, span_limit())
        algorithms = (check.algorithm for each in expectations.values() for check in each.checks)
        if settings.distributed and proof and not proof.evidence.by_list and set(algorithms) - CRCS.keys():
            log.warning("distributed_off", why="without a digest list, each shard must be hashed in order")
            settings = dataclasses.replace(settings, distributed=False)
        spans = list(spans_of(reads, span_limit(), node.pieces if node else None))

        def arrivals() -> Generator[tuple[Span, Any], None, None]:
            if spans:
                reading = Reading(store, loop, manifest, spans, settings, offline=offline)
                if node and any(span.size for span in spans):
                    yield from PieceReader(reading, node, expectations).run()
                else:
                    yield from read_directly(reading)

        threads = min(_MAX_HASHING_THREADS, max(2, usable_cores() // settings.local_ranks))
        repair = Repair(store, loop, proof.evidence if proof else Evidence(), node)
        verifier = Verifier(expectations, repair, weights, threads)
        expected = sum(span.size for span in spans)
        with progress.loading(settings.rank, settings.local_ranks, expected, Arrivals()):
            with contextlib.closing(arrivals()) as source, contextlib.closing(verifier.run(source)) as sound:
                yield from _tensors(sound, _copy_limit(spans), settings, progress, again)
            progress.verified_weights(manifest.source, weights)
    log.info("loaded", rank=settings.rank, **vars(Integrity.of(manifest.source, files, weights)))


def _goes_on_offline(
    node: Node, reads: list[ShardRead], store: Store, loop: BackgroundLoop, source: str, proof: Proof | None
) -> bool:
    """Whether the cache has all that is wanted, and the store is down. A demand may need the store's CRCs."""
    needs_store = proof and proof.evidence.demands and not proof.evidence.method
    if needs_store or not (reads and node.has_cached(reads)):
        return False
    if cause := loop.submit(outage_cause(store.probe(reads[0].shard.stored), store)).result():
        report_outage(source, cause, store.progress)
    return bool(cause)


def _store_checks(
    node: Node | None, reads: list[ShardRead], store: Store, loop: BackgroundLoop, proof: Proof, offline: bool
) -> dict[StoredObject, Check]:
    """The node cache keeps them, so that its bytes get the same check in an outage."""
    found = {} if offline else loop.submit(store_checks(store, proof, reads)).result()
    if node and node.cache and not proof.evidence.method:
        for stored, pieces in node.pieces.items():
            if pieces and stored in found:
                keep_checksum(node.cache, pieces[0], found[stored])
            elif pieces and offline and (check := kept_checksum(node.cache, pieces[0])):
                found[stored] = check
    return found


def _tensors(
    deliveries: Iterator[Delivery],
    copy_below: int,
    settings: StreamSettings,
    progress: Progress,
    again: Again,
) -> Tensors:
    for span, data, damage in deliveries:
        if not damage:
            progress.delivered(span.size, span.origins)
        if settings.destination:
            data = data.to(settings.destination)
        tensors = _tensors_in(span, data, copy_below if data.is_cpu else 0)
        del data
        if not damage:
            yield from tensors
            continue
        for name, tensor in tensors:
            with again(name, damage):
                yield name, tensor
