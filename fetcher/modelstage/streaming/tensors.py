"""Delivers every wanted tensor of one revision, verified and in file order, or raises a named failure."""

import contextlib
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from runai_model_streamer.safetensors_streamer.safetensors_pytorch import safetensors_to_torch_dtype

from modelstage.errors import ModelstageError, Reason
from modelstage.model.headers import Tensor
from modelstage.options import Options
from modelstage.pieces.layout import ranges_of
from modelstage.proof import Proof, report_small_files
from modelstage.staged import ShardRead
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Verified
from modelstage.status.summary import Integrity
from modelstage.streaming.line import Line, ReaderProcess
from modelstage.streaming.memory import Copier, MappedPieces
from modelstage.streaming.messages import Delivery, Join
from modelstage.streaming.plan import FIRST_LOAD, Plan, in_reading_order, reader_name
from modelstage.system.resources import memory_headroom

Tensors = Generator[tuple[str, Any], None, None]
_PACKED = "F4"  # torch holds these in pairs along the last axis.
_ROOM = 4  # A device needs room for so many of the largest tensor.
_MOST_KEPT = 4096  # Mappings, of the 65,000 that a process may have. After that, tensors are copies.


@dataclass(frozen=True, kw_only=True)
class Rank:
    """Who loads, and with whom."""

    label: str = "0"
    local: int = 1
    """How many ranks the pod has."""
    sharing: int = 1
    """How many of them make this same load."""
    purpose: str = FIRST_LOAD
    """Tells that load from others of the same model, such as a draft's."""


@dataclass(frozen=True)
class Destination:
    """A torch device that gets copies of the tensors. Without one, they are views on the host."""

    device: Any
    pins: bool = True
    """Whether the window is pinned for it. Only NVIDIA's CUDA does that."""
    most_bytes: int | None = None
    """If set, tensors stay on the host where more than this would be alive on the device, or it is full."""

    @classmethod
    def named(cls, name: str, *, pins: bool = True) -> "Destination | None":
        """This also initialises the device, and so refuses one that does not work before anything is read."""
        try:
            device = torch.zeros(1, device=name).device  # Now with its number.
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ModelstageError(
                Reason.BAD_SETTING,
                f"Cannot use device {name}: {error}.",
                "Pass cpu, or a GPU such as cuda:0.",
            ) from None
        return None if device.type == "cpu" else cls(device, pins and not torch.version.hip)


def stream_tensors(
    proof: Proof,
    reads: list[ShardRead] | None = None,
    options: Options | None = None,
    progress: Progress | None = None,
    rank: Rank | None = None,
    destination: Destination | None = None,
    spare: ReaderProcess | None = None,
) -> Tensors:
    """Nothing is known to be right until this is exhausted. By default it reads all of the main shards."""
    options, progress, rank = options or Options(), progress or Progress(), rank or Rank()
    manifest, is_whole = proof.staged.manifest, reads is None
    order = {manifest.shards[path].key: number for number, path in enumerate(in_reading_order(manifest))}
    reads = sorted(proof.staged.reads() if reads is None else reads, key=lambda read: order[read.shard.key])
    ranges = {read.shard.key: ranges_of(read.tensors) for read in reads}
    sizes = {key: sum(end - start for start, end in each) for key, each in ranges.items()}
    largest = max((_check_layouts(read.tensors) for read in reads), default=0)
    if destination and destination.most_bytes is not None and destination.most_bytes < _ROOM * largest:
        destination = None  # All stay on the host, since a model may join a large tensor with a small one.
    # A loop still has its last tensor while it waits for the next.
    holds = 0 if destination else min(2 * largest, sum(sizes.values()))
    join = Join(rank.label, rank.sharing, ranges, holds)

    def make_plan() -> Plan:
        parsed = {read.shard.key: read for read in reads} if is_whole else {}
        return Plan.of(proof, options, rank.sharing, parsed=parsed)

    name = reader_name(proof, options, rank.purpose) if rank.sharing > 1 or options.state_dir else None
    files = report_small_files(manifest, proof, progress)
    weights = (
        Verified(files.revision, files.digest, files.signer)
        if proof.policy.verify
        else Verified(files.revision)
    )
    with (
        progress.loading(rank.label, rank.local, sum(sizes.values())),
        contextlib.closing(Line(name, join, manifest, make_plan, options.timeout, progress, spare)) as line,
    ):
        # vLLM keeps whole tensors until it has built their layer, in a reload or for online quantization.
        most_shared = memory_headroom() // 4 if rank.sharing > 1 else 0
        yield from tensors_from(line, reads, progress, destination, most_shared)
        for key, method in (line.latest.methods or {}).items():
            if sizes[key]:
                weights.add(method, sizes[key])
        progress.verified_weights(manifest.source, weights)
    log.info("loaded", rank=rank.label, **vars(Integrity.of(manifest.source, files, weights)))


def _check_layouts(tensors: list[Tensor]) -> int:
    """Returns the size of the largest."""
    for tensor in tensors:
        dtype, shape = tensor.dtype, tensor.shape
        if dtype not in safetensors_to_torch_dtype or (dtype == _PACKED and shape and shape[-1] % 2):
            raise ModelstageError(
                Reason.WRONG_KIND,
                f"torch {torch.__version__} cannot hold {tensor.name!r}: {dtype}, {list(shape)}.",
                "Use a checkpoint in a dtype that this vLLM supports.",
            )
    return max((tensor.size for tensor in tensors), default=0)


def tensors_from(
    line: Line,
    reads: list[ShardRead],
    progress: Progress,
    destination: Destination | None,
    most_shared: int = 0,
) -> Tensors:
    """The reads must be those that the rank has joined with, in reading order."""
    with contextlib.closing(_Taker(line, progress, destination, most_shared)) as taker:
        for read in reads:
            key = read.shard.key
            for each in read.tensors:
                shape = each.shape
                if each.dtype == _PACKED and shape:
                    shape = (*shape[:-1], shape[-1] // 2)
                tensor = taker.take(key, each.offset, each.size, safetensors_to_torch_dtype[each.dtype])
                if len(shape) != 1:  # torch parses separate numbers faster than a tuple.
                    tensor = tensor.view(*shape) if shape else tensor.view(())
                yield each.name, tensor
                del tensor
        taker.finish()


class _Taker:
    """Goes through a rank's pieces, and releases each when no tensor depends on it any more.

    Tensors that the model keeps stay in the window, where all ranks share their pages, up to `most_shared`
    bytes. Beyond that and at the end, all but the latest get pages of their own.
    """

    def __init__(
        self, line: Line, progress: Progress, destination: Destination | None, most_shared: int
    ) -> None:
        self._most_shared = most_shared
        self._line = line
        self._progress = progress
        self._destination = destination
        self._pieces = line.pieces(self._release)
        self._piece: Delivery | None = None
        self._taken = 0  # Of its bytes.
        self._passed: list[int] = []
        self._mapped: set[int] = set()  # Pieces that are released with their mapping.
        self._mappings: deque[MappedPieces] = deque()
        self._kept = 0
        self._copier: Copier | None = None
        self._copied_bytes = 0  # Those that are still alive.
        self._has_filled_device = False

    def take(self, key: str, offset: int, size: int, dtype: Any) -> Any:
        """As a vector. This runs for each tensor, so it does little."""
        if not size:
            return torch.empty(
                0, dtype=dtype, device=self._destination.device if self._destination else "cpu"
            )
        piece, end = self._piece, offset + size
        if (
            piece
            and piece.key == key
            and end <= piece.end
            and piece.number in self._mapped
            and not self._destination
        ):
            self._taken += size
            return self._mappings[-1].view(offset, size, dtype)
        if (copy := self._allocate(size)) is not None:
            for each in self._pieces_with(key, offset, end):
                self._copier_for(copy.device).copy(each, copy, offset)
            return copy.view(dtype)
        pieces = []
        for each in self._pieces_with(key, offset, end):
            pieces.append(each)
            is_new = each.number not in self._mapped
            self._mapped.add(each.number)
        if is_new:
            self._mappings.append(MappedPieces(self._line.window, pieces))
        return self._mappings[-1].view(offset, size, dtype)

    def finish(self) -> None:
        """A check may need pieces that no tensor has."""
        self._most_shared = 0  # One tensor that outlives the load would hold the pages of all.
        while self._advance():
            pass

    def close(self) -> None:
        self._pieces.close()
        self._mappings.clear()
        if self._copier:
            self._copier.close()

    def _pieces_with(self, key: str, offset: int, end: int) -> Iterator[Delivery]:
        while offset < end:
            while not ((piece := self._piece) and piece.key == key and offset < piece.end):
                if not self._advance():
                    raise AssertionError(f"the reader has left out byte {offset} of {key}")
            assert piece.offset <= offset
            yield piece
            self._taken += min(end, piece.end) - offset
            offset = piece.end

    def _advance(self) -> bool:
        if self._piece:
            self._progress.delivered(self._taken, self._piece.origin)
            self._taken = 0
            if self._piece.number not in self._mapped:
                self._passed.append(self._piece.number)
        self._piece = next(self._pieces, None)
        return self._piece is not None

    def _release(self) -> list[int]:
        released, self._passed = self._passed, []
        mappings, self._mappings, size = self._mappings, deque(), 0
        for age, mapping in enumerate(reversed(mappings)):
            if mapping.is_in_use:
                size += mapping.size
                if not age or (size <= self._most_shared and age < _MOST_KEPT):
                    self._mappings.appendleft(mapping)
                    continue
                mapping.keep_what_is_in_use()
                self._kept += 1
            numbers = [piece.number for piece in mapping.pieces]
            self._mapped.difference_update(numbers)
            released += numbers
        return released

    def _allocate(self, size: int) -> Any:
        """None for a tensor that is to be a view."""
        if place := self._destination:
            if place.most_bytes is None:
                return torch.empty(size, dtype=torch.uint8, device=place.device)
            with contextlib.suppress(torch.OutOfMemoryError):
                if self._copied_bytes + size <= place.most_bytes:
                    tensor = torch.empty(size, dtype=torch.uint8, device=place.device)
                    self._count_copied(size)
                    weakref.finalize(tensor.untyped_storage(), self._count_copied, -size).atexit = False
                    return tensor
            if not self._has_filled_device:
                self._has_filled_device = True
                why = "the device is full, so some tensors are on the host. --no-device-ring puts all there"
                log.info("device_ring_off", why=why)
        return torch.empty(size, dtype=torch.uint8, device="cpu") if self._kept > _MOST_KEPT else None

    def _count_copied(self, size: int) -> None:
        self._copied_bytes += size

    def _copier_for(self, device: Any) -> Copier:
        if not self._copier:
            place = self._destination
            pinned = self._line.latest.reused if not place or place.pins else 0
            self._copier = Copier(self._line.window, device, pinned)
            self._copier.pin()  # Only now, so that `close` undoes it whatever interrupts it.
        return self._copier
