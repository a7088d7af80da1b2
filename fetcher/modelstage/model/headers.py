"""Which tensors are where: safetensors headers, checked as that library checks them, and the index.

Both are held to our limits, and each tensor's name is in memory only once.
"""

import functools
import itertools
import posixpath
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple, cast

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.contents import check_not_placeholder, invalid_json, shorten, standard_json

LENGTH_BYTES = 8
_METADATA = "__metadata__"
_MAX_COUNT = 2**64 - 1
_BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["I16", "U16", "F16", "BF16"], 16),
    **dict.fromkeys(["I32", "U32", "F32"], 32),
    **dict.fromkeys(["I64", "U64", "F64", "C64"], 64),
}
_Count = Annotated[int, msgspec.Meta(ge=0)]
STALE_REMEDY = "If the index is out of date and the shards are right, pass --ignore-index."


class Tensor(NamedTuple):
    """One tensor's place in a shard."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    size: int


class _Entry(msgspec.Struct):
    """A tensor as the header's JSON gives it."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


_members = msgspec.json.Decoder(dict[str, msgspec.Raw])
_entry = msgspec.json.Decoder(_Entry)
_metadata = msgspec.json.Decoder(dict[str, str] | None)


def header_length(start: bytes, file_size: int, path: str) -> int:
    """The length of the header, with its 8-byte prefix, from the first bytes of the file."""
    check_not_placeholder(start, path)
    if len(start) < LENGTH_BYTES:
        raise _corrupt(path, f"it has {file_size} bytes, too few for a header")
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if LENGTH_BYTES + length > file_size:
        raise _corrupt(path, f"it has {file_size} bytes, but its header alone claims {LENGTH_BYTES + length}")
    limits.check(length, limits.MAX_HEADER_BYTES, f"header bytes in {path}")
    return LENGTH_BYTES + length


def parse_header(header: bytes, file_size: int, path: str) -> list[Tensor]:
    """The tensors in file order. `header` includes the length prefix."""
    limits.check(limits.text_size(header[LENGTH_BYTES:]), limits.MAX_HEADER_BYTES, f"header bytes in {path}")
    limits.check_json(header[LENGTH_BYTES:], path)
    tensors = []
    name = None
    try:
        for name, raw in _members.decode(memoryview(header)[LENGTH_BYTES:]).items():
            if name == _METADATA:
                _metadata.decode(raw)
            else:
                tensors.append(_tensor(name, _entry.decode(raw), len(header), path))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        where = "its header" if name is None else f"the header's entry {shorten(name)!r}"
        raise _corrupt(path, f"{where} is not valid ({error})") from None
    except RecursionError:
        raise limits.too_deep(path) from None

    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = len(header)
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the one before" if tensor.offset < end else "follows a gap"
            raise _corrupt(
                path, f"tensor {shorten(tensor.name)!r} {fault}: it starts at byte {tensor.offset}, not {end}"
            )
        end += tensor.size
    if end != file_size:
        fault = "is truncated" if file_size < end else "has bytes after its last tensor"
        raise _corrupt(path, f"it {fault}: the object has {file_size} bytes, and its header describes {end}")
    return tensors


def tensor_names(header: bytes) -> list[str]:
    """Of a header that `parse_header` has accepted."""
    return [name for name in _members.decode(memoryview(header)[LENGTH_BYTES:]) if name != _METADATA]


def _tensor(name: str, entry: _Entry, data_start: int, path: str) -> Tensor:
    if entry.dtype not in _BITS:
        raise _corrupt(path, f"tensor {shorten(name)!r} has the unknown dtype {shorten(entry.dtype)!r}")
    bits = 1
    for factor in itertools.chain(entry.shape, [_BITS[entry.dtype]]):
        bits *= factor
        if max(bits, factor) > _MAX_COUNT:
            raise _corrupt(path, f"the shape of tensor {shorten(name)!r} overflows")
    start, end = entry.data_offsets
    if bits != 8 * (end - start):
        raise _corrupt(
            path, f"tensor {shorten(name)!r} needs {bits / 8:.15g} bytes, but its offsets span {end - start}"
        )
    return Tensor(name, sys.intern(entry.dtype), entry.shape, data_start + start, end - start)


def _corrupt(path: str, fault: str) -> ModelstageError:
    return ModelstageError(
        Reason.SHARD_CORRUPT,
        f"{path} is not a sound safetensors file: {fault}.",
        "Upload it again.",
        path=path,
    )


@dataclass(frozen=True, slots=True)
class TensorNames:
    """The names in a header, parsed again whenever they are walked."""

    header: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return iter(tensor_names(self.header))


@dataclass(frozen=True, slots=True)
class Header:
    """What planning needs of a shard's header. Whole tensor lists would take several times the memory."""

    raw: bytes
    names: TensorNames
    bytes_by_dtype: Counter[str]
    largest: Tensor | None
    """For reports: it has no shape."""

    @classmethod
    def of(cls, raw: bytes, tensors: list[Tensor]) -> "Header":
        by_dtype: Counter[str] = Counter()
        for tensor in tensors:
            by_dtype[tensor.dtype] += tensor.size
        if largest := max(tensors, key=lambda tensor: tensor.size, default=None):
            largest = largest._replace(name=shorten(largest.name), shape=())
        return cls(raw, TensorNames(raw, len(tensors)), by_dtype, largest)


class _Index(msgspec.Struct):
    """msgspec does not know `Hashable`, so it passes each value through a hook, which shares equal ones."""

    weight_map: dict[str, Hashable]


def parse_index(data: bytes, path: str) -> dict[str, str]:
    """Which shard each tensor is in."""

    @functools.cache
    def shard_path(_: type, name: object) -> str:
        if not isinstance(name, str):
            raise TypeError("not a file name")
        limits.check(shard_path.cache_info().currsize + 1, limits.MAX_KEYS, f"shards in {path}")
        limits.check(len(name), limits.MAX_SHARD_NAME, f"characters in a shard's name in {path}")
        return posixpath.normpath(name)

    limits.check(limits.text_size(data), limits.MAX_INDEX_BYTES, f"bytes in {path}")
    limits.check_json(data, path)
    try:
        weight_map = msgspec.json.decode(
            standard_json(data, path), type=_Index, dec_hook=shard_path
        ).weight_map
    except msgspec.ValidationError:
        weight_map = {}
    if not weight_map:
        raise invalid_json(path, "it has no weight_map from tensor names to file names")
    limits.check(len(weight_map), limits.MAX_TENSORS, f"tensors in {path}")
    return cast(dict[str, str], weight_map)


def assign_tensors(
    headers: Mapping[str, Header], weight_map: Mapping[str, str], index: str | None
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each tensor's one shard, and for each shard the copies that the index overrules.

    A tensor that the index names but no shard has gets no home. The model may never ask for it.
    """
    lost = Counter(weight_map.values())
    skips = defaultdict(list)
    with_unindexed = {}
    for path, header in headers.items():
        for name in header.names:
            if (home := weight_map.get(name)) == path:
                lost[path] -= 1
            elif home is None:
                with_unindexed[path] = header
            else:
                skips[path].append(name)
    homes = dict(weight_map)
    for name in _absent_tensors(headers, weight_map, +lost, skips, index):
        del homes[name]
    for path, header in with_unindexed.items():
        for name in header.names:
            if name not in weight_map and homes.setdefault(name, path) != path:
                raise ModelstageError(
                    Reason.DUPLICATE_TENSOR,
                    f"Tensor {shorten(name)!r} is in both {homes[name]} and {path}, "
                    "and no index says which is right.",
                    "Delete or --exclude the stale file, or upload the index.",
                    path=path,
                )
    return homes, skips


def _absent_tensors(
    headers: Mapping[str, Header],
    weight_map: Mapping[str, str],
    lost: Collection[str],
    skips: Mapping[str, list[str]],
    index: str | None,
) -> list[str]:
    """`lost` are the shards that lack some of theirs. One that lacks all is of another save, as is a move."""
    present = {name for path in lost for name in headers[path].names if weight_map.get(name) == path}
    absent = (
        [name for name, home in weight_map.items() if home in lost and name not in present] if lost else []
    )
    elsewhere, in_use = set().union(*skips.values()), {weight_map[name] for name in present}
    if stale := [name for name in absent if name in elsewhere or weight_map[name] not in in_use]:
        raise ModelstageError(
            Reason.INDEX_STALE,
            f"{index} puts tensor {shorten(stale[0])!r} in {weight_map[stale[0]]}, but it is not there "
            f"({len(absent)} of {len(weight_map)} tensors are misplaced).",
            f"Upload the shards and index of one revision. {STALE_REMEDY}",
            path=weight_map[stale[0]],
        )
    return absent
