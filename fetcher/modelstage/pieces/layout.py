"""How a shard is cut into pieces, and which a node needs. docs/node-cache.md describes the format.

The cut follows from the shard's header alone, so one copy serves any number of ranks. It follows the tensors,
as the digest list does, so a rank that skips experts or layers needs no piece of them.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from modelstage.integrity.checks import Check
from modelstage.integrity.digest_list import cut_parts, regroup
from modelstage.model.contents import read_members
from modelstage.model.headers import Tensor, parse_header
from modelstage.model.listing import StoredObject
from modelstage.model.stages import TEXT_CONFIGS, in_a_draft, loaded_by
from modelstage.proof import Proof
from modelstage.staged import Manifest, ShardRead, StagedModel
from modelstage.status.records import Stages
from modelstage.system.sizes import KIB, MIB

_CONFIG = "config.json"
_CONFIG_MEMBERS = ("num_hidden_layers", "num_nextn_predict_layers", "tie_word_embeddings", *TEXT_CONFIGS)
SUFFIX = ".piece"
BY_CONTENT = "2-"
"""How the name of a piece in format 2 begins. One in format 1 is named by its place."""
Range = tuple[int, int]
"""The offset of its first byte, and that after its last."""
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
    """By its place: the object's identity, the offset and the size."""
    checks: tuple[Check, ...] = ()
    """The parts of the digest list that it consists of."""
    by_place: tuple["Piece", ...] = ()
    """With checks, the pieces that hold its bytes in a cache that was filled without them."""

    @property
    def end(self) -> int:
        return self.offset + self.size

    def follows(self, other: "Piece") -> bool:
        """Whether one request can read both."""
        return (self.stored, self.offset) == (other.stored, other.end)

    @property
    def identity(self) -> str:
        return self.name.partition("-")[0]

    @property
    def cached_name(self) -> str:
        """With checks it follows from the content, and so is the same in every copy and version."""
        if not self.checks:
            return self.name
        content = hashlib.sha256(b"".join(check.value for check in self.checks)).hexdigest()
        return f"{BY_CONTENT}{content}-{self.size}{SUFFIX}"


def identity_of(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogateescape")).hexdigest()[:32]


def shard_entries(manifest: Manifest) -> list[str]:
    """Each shard's identity, found without parsing a header."""
    return [_identity(manifest, shard.stored) for shard in manifest.shards.values()]


def cut(proof: Proof, path: str, read: ShardRead | None = None) -> list[Piece]:
    """All of a shard behind its header, in order. `read` spares parsing that, and must be unfiltered."""
    staged, read = proof.staged, read or proof.staged.reads([path])[0]
    start, size = staged.manifest.files[path].size, read.shard.size
    by_place = cut_by_place(staged.manifest, read, (start, size))
    if not proof.evidence.by_list:
        return by_place
    # No part may lie in two pieces, so small tensors are first joined as the list joins them.
    tensors = parse_header(staged.content(path), size, path) if read.shard.skip else read.tensors
    parts = proof.evidence.part_checks(path, size)
    number_at = {part.start: number for number, part in enumerate(parts)} | {size: len(parts)}
    pieces = []
    for piece in _pieces(staged.manifest, read, start, cut_parts(tensors, size)):
        if not (piece.offset in number_at and piece.end in number_at):
            return by_place  # The list has only the whole file's hash.
        checks = tuple(parts[number_at[piece.offset] : number_at[piece.end]])
        same = tuple(by_place[n] for n in overlapping(by_place, [(piece.offset, piece.end)]))
        pieces.append(piece._replace(checks=checks, by_place=same))
    return pieces


def cut_by_place(manifest: Manifest, read: ShardRead, whole: Range) -> list[Piece]:
    return _pieces(manifest, read, whole[0], _tensors_and_gaps(read, *whole))


def _pieces(manifest: Manifest, read: ShardRead, start: int, sizes: Iterable[int]) -> list[Piece]:
    stored = read.shard.stored
    identity, sizes = (
        _identity(manifest, stored),
        regroup(sizes, _SMALL_TENSOR, _LARGEST_GROUP, LARGEST_PIECE),
    )
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=start))
    return [Piece(stored, at, end - at, f"{identity}-{at}-{end - at}{SUFFIX}") for at, end in edges]


def ranges_of(tensors: Iterable[Tensor]) -> list[Range]:
    """Neighbours are joined."""
    edges: list[int] = []
    for tensor in tensors:
        if edges and edges[-1] == tensor.offset:
            edges[-1] += tensor.size
        elif tensor.size:
            edges += tensor.offset, tensor.offset + tensor.size
    return list(zip(edges[::2], edges[1::2], strict=True))


def overlapping(parts: Sequence[Piece] | Sequence[Check], ranges: Iterable[Range]) -> list[int]:
    """The numbers of those that hold any of these bytes. The parts follow each other."""
    numbers = set[int]()
    for start, end in ranges:
        first = bisect.bisect_right(parts, start, key=lambda part: part.end)
        numbers.update(range(first, bisect.bisect_left(parts, end, first, key=lambda p: p.end - p.size)))
    return sorted(numbers)


def size_in(name: str) -> int | None:
    """None if that is not a piece's name."""
    *before, size = name.removesuffix(SUFFIX).split("-")
    return int(size) if name.endswith(SUFFIX) and len(before) == 2 and size.isdecimal() else None


def _identity(manifest: Manifest, stored: StoredObject) -> str:
    store = manifest.connection and (manifest.connection.endpoint or manifest.connection.region)
    return identity_of(
        store, manifest.bucket, stored.key, stored.size, stored.etag, *filter(None, [stored.modified])
    )


def _tensors_and_gaps(read: ShardRead, at: int, end: int) -> Iterator[int]:
    """Their sizes. A gap holds tensors that the index takes from elsewhere, which a signature covers too."""
    for tensor in read.tensors:
        if tensor.offset > at:
            yield tensor.offset - at
        yield tensor.size
        at = tensor.offset + tensor.size
    yield end - at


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


def shards_with(proof: Proof, is_loaded: Callable[[str], bool]) -> Iterator[tuple[list[Piece], list[Piece]]]:
    """For each main shard that has such tensors: all of its pieces, and those that hold them."""
    for path in proof.staged.main_shards:
        (read,) = proof.staged.reads([path])
        pieces = cut(proof, path, read)
        if wanted := overlapping(pieces, ranges_of(t for t in read.tensors if is_loaded(t.name))):
            yield pieces, [pieces[number] for number in wanted]


def every_tensor(_: str) -> bool:
    return True


def _config(staged: StagedModel) -> dict[str, Any]:
    if _CONFIG not in staged.manifest.files:
        return {}
    return read_members(staged.content(_CONFIG), _CONFIG, _CONFIG_MEMBERS)
