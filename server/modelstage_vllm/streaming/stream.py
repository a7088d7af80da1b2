"""Delivers every wanted tensor of one revision, once and in file order, or raises a named failure."""

import contextlib
from collections.abc import Generator
from typing import Any

from modelstage.manifest import Manifest
from modelstage.staged import ShardRead, StagedModel
from modelstage.status.progress import Progress
from modelstage_vllm.streaming.resumable_reader import ResumableReader
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.spans import spans_of
from modelstage_vllm.streaming.tensors import check_layouts, copy_limit, tensors_in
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
    progress.staged(manifest.source, manifest.revision)
    with progress.loading(settings.rank, settings.local_ranks, sum(span.size for span in spans)):
        if not spans:
            return
        copy_below = copy_limit(spans)
        reader = ResumableReader(manifest, spans, settings, progress)
        with contextlib.closing(reader), contextlib.closing(reader.run()) as stream:
            for span, data in stream:
                position = None if settings.distributed else (span.stored.key, span.offset + span.size)
                progress.delivered(span.size, span.buffered, position)
                if settings.destination:
                    data = data.to(settings.destination)
                yield from tensors_in(span, data, copy_below if data.is_cpu else 0)
                del data
