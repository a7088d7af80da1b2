"""Safetensors headers, checked as the safetensors library checks them, and held to our limits."""

import itertools
import sys
from typing import Annotated, NamedTuple

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.contents import check_not_placeholder, shorten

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
