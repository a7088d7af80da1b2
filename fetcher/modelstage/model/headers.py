"""Which tensors are where: safetensors headers, checked as that library checks them, and the index.

Both are held to our limits, and each tensor's name is in memory only once.
"""

import functools
import operator
import posixpath
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Annotated, cast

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


class Tensor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One tensor's place in a shard. There may be 500,000, which the garbage collector need not look at."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    size: int


class _Entry(msgspec.Struct, gc=False):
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

    tensors.sort(key=operator.attrgetter("offset", "size"))
    end = len(header)
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the one before" if tensor.offset < end else "follows a gap"
            place = f"it starts at byte {tensor.offset}, not {end}"
            raise _corrupt(path, f"tensor {shorten(tensor.name)!r} {fault}: {place}")
        end += tensor.size
    if end != file_size:
        fault = "is truncated" if file_size < end else "has bytes after its last tensor"
        raise _corrupt(path, f"it {fault}: the object has {file_size} bytes, and its header describes {end}")
    return tensors


def _tensor(name: str, entry: _Entry, data_start: int, path: str) -> Tensor:
    if entry.dtype not in _BITS:
        raise _corrupt(path, f"tensor {shorten(name)!r} has the unknown dtype {shorten(entry.dtype)!r}")
    bits = 1
    for factor in (*entry.shape, _BITS[entry.dtype]):
        bits *= factor
        if bits > _MAX_COUNT or factor > _MAX_COUNT:
            raise _corrupt(path, f"the shape of tensor {shorten(name)!r} overflows")
    start, end = entry.data_offsets
    if bits != 8 * (size := end - start):
        fault = f"needs {bits / 8:.15g} bytes, but its offsets span {size}"
        raise _corrupt(path, f"tensor {shorten(name)!r} {fault}")
    return Tensor(name, sys.intern(entry.dtype), entry.shape, data_start + start, size)


def _corrupt(path: str, fault: str) -> ModelstageError:
    problem = f"{path} is not a sound safetensors file: {fault}."
    return ModelstageError(Reason.SHARD_CORRUPT, problem, "Upload it again.", path=path)


@dataclass(frozen=True, slots=True)
class Header:
    """What planning needs of a shard's header. Whole tensor lists would take several times the memory."""

    raw: bytes
    bytes_by_dtype: Counter[str]
    largest: Tensor | None
    """For reports: it has no shape."""

    @classmethod
    def of(cls, raw: bytes, tensors: list[Tensor]) -> "Header":
        by_dtype: Counter[str] = Counter()
        for tensor in tensors:
            by_dtype[tensor.dtype] += tensor.size
        if largest := max(tensors, key=lambda tensor: tensor.size, default=None):
            largest = msgspec.structs.replace(largest, name=shorten(largest.name), shape=())
        return cls(raw, by_dtype, largest)

    @property
    def names(self) -> list[str]:
        """Parsed again each time."""
        return [name for name in _members.decode(memoryview(self.raw)[LENGTH_BYTES:]) if name != _METADATA]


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
        index = msgspec.json.decode(standard_json(data, path), type=_Index, dec_hook=shard_path)
        weight_map = index.weight_map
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
    absent, homes = set(weight_map), dict(weight_map)
    skips, in_use = defaultdict(list), set()
    for path, header in headers.items():
        for name in header.names:
            if (home := homes.setdefault(name, path)) == path:
                if name in absent:
                    absent.remove(name)
                    in_use.add(path)
            elif name in weight_map:
                skips[path].append(name)
            else:
                raise ModelstageError(
                    Reason.DUPLICATE_TENSOR,
                    f"Tensor {shorten(name)!r} is in both {home} and {path}, "
                    "and no index says which is right.",
                    "Delete or --exclude the stale file, or upload the index.",
                    path=path,
                )
    # A tensor that has moved, or a shard that lacks all of its own, shows another save.
    moved = {name for names in skips.values() for name in names if name in absent}
    for name, home in weight_map.items():
        if name in moved or home not in in_use:
            raise ModelstageError(
                Reason.INDEX_STALE,
                f"{index} puts tensor {shorten(name)!r} in {home}, but it is not there "
                f"({len(absent)} of {len(weight_map)} tensors are misplaced).",
                f"Upload the shards and index of one revision. {STALE_REMEDY}",
                path=home,
            )
    for name in absent:
        del homes[name]
    return homes, skips
