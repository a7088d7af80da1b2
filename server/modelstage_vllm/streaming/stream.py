"""Delivers every due tensor of one revision, once and in file order, or raises a named failure."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

from modelstage.manifest import Manifest
from modelstage.progress import Progress
from modelstage.records import Load
from modelstage.staged import ShardRead, StagedModel
from modelstage_vllm.streaming.delivery import Delivery
from modelstage_vllm.streaming.early import Due
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.tensors import as_tensor, torch_layout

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
    dues = [
        Due(stored, tensor) for read in reads for stored in [read.shard.stored] for tensor in read.tensors
    ]
    for due in dues:
        torch_layout(due.tensor)  # Refuses an unusable dtype before anything is read.
    load = progress.record.load or Load(settings.rank, settings.local_ranks)
    load.expected_bytes += sum(due.tensor.size for due in dues)
    load.active, load.position = True, None
    progress.record.load = load  # Not before, or an idle rank would seem to have passed every piece.
    progress.staged(manifest)
    progress.enter("loading")  # Head start stops fetching when it sees this.
    began = time.monotonic() - load.seconds

    def tick() -> None:
        load.seconds = time.monotonic() - began

    try:
        if dues:
            with contextlib.closing(Delivery(manifest, dues, settings, progress, tick).run()) as stream:
                for due, data in stream:
                    load.loaded_bytes += due.tensor.size
                    load.head_start_bytes += due.early
                    if not settings.distributed:
                        load.position = due.stored.key, due.tensor.offset + due.tensor.size
                    tick()
                    yield due.tensor.name, as_tensor(data, due.tensor)
                    del data
        progress.record.phases["warming"] = time.time()
    finally:
        tick()
        load.active = False
        progress.flush()
