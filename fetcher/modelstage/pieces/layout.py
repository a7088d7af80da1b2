"""How a shard is cut into pieces, and which a node needs. docs/node-cache.md describes the format.

The cut follows from the shard's header alone, so one copy serves any number of ranks. It follows the tensors,
as the digest list does, so a rank that skips experts or layers needs no piece of them.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from modelstage.integrity.digest_list import regroup
from modelstage.model.contents import read_members
from modelstage.model.headers import Tensor
from modelstage.model.listing import StoredObject
from modelstage.model.stages import TEXT_CONFIGS, in_a_draft, loaded_by
from modelstage.staged import Manifest, ShardRead, StagedModel
from modelstage.status.records import Stages
from modelstage.system.sizes import KIB, MIB

_CONFIG = "config.json"
_CONFIG_MEMBERS = ("num_hidden_layers", "num_nextn_predict_layers", "tie_word_embeddings", *TEXT_CONFIGS)
FORMAT = 1
SUFFIX = ".piece"
# Changing one of these makes another format.
LARGEST_PIECE = 16 * MIB
_SMALL_TENSOR = 512 * KIB
_LARGEST_GROUP = 4 * MIB


class Piece(NamedTuple):
    """Some small tensors, one larger tensor, or a part of a large one."""

    stored: StoredObject
    offset: int
    size: int
    name: str
    """Of its file: the object's identity, the offset and the size."""

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def identity(self) -> str:
        return self.name.partition("-")[0]


def identity_of(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogateescape")).hexdigest()[:32]


def shard_entries(manifest: Manifest) -> list[str]:
    """Each shard's identity, found without parsing a header."""
    return [_identity(manifest, shard.stored) for shard in manifest.shards.values()]


def cut(staged: StagedModel, path: str, read: ShardRead | None = None) -> list[Piece]:
    """All of a shard behind its header, in order.

    `read` spares parsing the header again. It must have all the tensors, or the pieces would be others.
    """
    manifest, read = staged.manifest, read or staged.reads([path])[0]
    stored, identity = read.shard.stored, _identity(manifest, read.shard.stored)
    start = manifest.files[path].size
    sizes = regroup(_tensors_and_gaps(read, start), _SMALL_TENSOR, _LARGEST_GROUP, LARGEST_PIECE)
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=start))
    return [Piece(stored, at, end - at, f"{identity}-{at}-{end - at}{SUFFIX}") for at, end in edges]


def pieces_with(pieces: list[Piece], tensors: Iterable[Tensor]) -> list[Piece]:
    """Those of one shard that hold any of these bytes."""
    starts, numbers = [piece.offset for piece in pieces], set[int]()
    for tensor in tensors:
        if tensor.size:
            first = bisect.bisect_right(starts, tensor.offset) - 1
            numbers.update(range(first, bisect.bisect_left(starts, tensor.offset + tensor.size, first)))
    return [pieces[number] for number in sorted(numbers)]


def size_in(name: str) -> int | None:
    """None if that is not a piece's name."""
    *before, size = name.removesuffix(SUFFIX).split("-")
    return int(size) if name.endswith(SUFFIX) and len(before) == 2 and size.isdecimal() else None


def _identity(manifest: Manifest, stored: StoredObject) -> str:
    store = manifest.connection and (manifest.connection.endpoint or manifest.connection.region)
    return identity_of(
        store, manifest.bucket, stored.key, stored.size, stored.etag, *filter(None, [stored.modified])
    )


def _tensors_and_gaps(read: ShardRead, header_size: int) -> Iterator[int]:
    """Their sizes. A gap holds tensors that the index takes from elsewhere, which a signature covers too."""
    at = header_size
    for tensor in read.tensors:
        if tensor.offset > at:
            yield tensor.offset - at
        yield tensor.size
        at = max(at, tensor.offset + tensor.size)
    yield read.shard.size - at


def tensors_of(
    staged: StagedModel, stages: Stages | None, *, drafts: bool = True
) -> Callable[[str], bool] | None:
    """Whether these pipeline stages load a tensor. None if the config does not tell."""
    config = functools.cache(lambda: _config(staged))
    is_loaded: Callable[[str], bool] | None = every_tensor
    if stages and len(stages.local) != stages.size:
        is_loaded = loaded_by(config(), stages.size, stages.local, stages.partition)
    if drafts or not is_loaded:
        return is_loaded
    is_a_drafts = in_a_draft(config())
    return lambda name: is_loaded(name) and not is_a_drafts(name)


def shards_with(
    staged: StagedModel, is_loaded: Callable[[str], bool]
) -> Iterator[tuple[list[Piece], list[Piece]]]:
    """For each main shard that has such tensors: all of its pieces, and those that hold them."""
    for path in staged.main_shards:
        (read,) = staged.reads([path])
        pieces = cut(staged, path, read)
        if wanted := pieces_with(pieces, (tensor for tensor in read.tensors if is_loaded(tensor.name))):
            yield pieces, wanted


def every_tensor(_: str) -> bool:
    return True


def _config(staged: StagedModel) -> dict[str, Any]:
    if _CONFIG not in staged.manifest.files:
        return {}
    return read_members(staged.content(_CONFIG), _CONFIG, _CONFIG_MEMBERS)
