"""Delivers every due tensor of one revision, once and in file order, or raises a named failure."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

from modelstage.manifest import Manifest
from modelstage.staged import ShardRead, StagedModel
from modelstage.status.progress import Progress
from modelstage.status.records import Load
from modelstage_vllm.streaming.reader import SpanReader
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import spans_of
from modelstage_vllm.streaming.tensors import check_layouts, tensors_in
from modelstage_vllm.streaming.tuning import span_limit

Tensors = Generator[tuple[str, Any], None, None]


def stream_model(
    staged: StagedModel, settings: StreamSettings | None = None, progress: Progress | None = None
) -> Tensors:
    return stream_tensors(
        staged.manifest, staged.reads(), settings or StreamSettings(), progress or Progress()
    )


def stream_tensors(
    manifest: Manifest, reads: list[ShardRead], settings: StreamSettings, progress: Progress
) -> Tensors:
    """Nothing is known to be right until this is exhausted, when the shards are checked again."""
    for read in reads:
        check_layouts(read.tensors)  # Before anything is read.
    spans = list(spans_of(reads, span_limit()))
    load = progress.record.load or Load(settings.rank, settings.local_ranks)
    load.expected_bytes += sum(span.size for span in spans)
    load.active, load.position = True, None
    progress.record.load = load  # Not before, or an idle rank would seem to have passed every piece.
    progress.staged(manifest)
    progress.enter("loading")  # Head start stops fetching when it sees this.
    began = time.monotonic() - load.seconds

    def tick() -> None:
        load.seconds = time.monotonic() - began

    try:
        if spans:
            with contextlib.closing(SpanReader(manifest, spans, settings, progress, tick).run()) as stream:
                for span, data in stream:
                    load.loaded_bytes += span.size
                    load.head_start_bytes += span.buffered
                    if not settings.distributed:
                        load.position = span.stored.key, span.offset + span.size
                    tick()
                    if settings.destination:
                        data = data.to(settings.destination)
                    yield from tensors_in(span, data)
                    del data
        progress.record.phases["warming"] = time.time()
    finally:
        tick()
        load.active = False
        progress.flush()
