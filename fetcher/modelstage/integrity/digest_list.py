"""modelstage.digests.json, and the model's digest. docs/integrity.md describes both formats.

Everything in the list follows from the files' paths and bytes. So the digest can cover the digests of the
parts too, and whoever trusts it may trust them.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.model import limits
from modelstage.model.headers import Tensor
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, is_safe
from modelstage.system.sizes import KIB, MIB

FORMAT = 1
PART_HASH = "blake3"
# Changing one of these changes every digest.
_LARGEST_PART = 16 * MIB
_SMALL_TENSOR = 64 * KIB
_LARGEST_GROUP = 256 * KIB
_HEX_DIGITS = 64
_HEX = re.compile("[0-9a-f]*")

_Size = Annotated[int, msgspec.Meta(ge=0)]


class ListedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file. A .safetensors file also has parts, which follow each other and begin with its header."""

    size: _Size
    sha256: str
    part_sizes: tuple[Annotated[int, msgspec.Meta(gt=0)], ...] = ()
    part_digests: str = ""
    """The BLAKE3 of each part in hex, with nothing between them."""

    def whole(self) -> Check:
        return Check(0, self.size, "sha256", bytes.fromhex(self.sha256))

    def parts(self) -> Iterator[Check]:
        """Those of a file without parts are the whole file."""
        if not self.part_sizes:
            yield self.whole()
        edges = itertools.pairwise(itertools.accumulate(self.part_sizes, initial=0))
        for number, (start, end) in enumerate(edges):
            value = self.part_digests[number * _HEX_DIGITS : (number + 1) * _HEX_DIGITS]
            yield Check(start, end, PART_HASH, bytes.fromhex(value))


class _Format(msgspec.Struct):
    """The one member that every format has."""

    format: int


class _List(msgspec.Struct):
    """The file. Its own digest tells damage to the list from damage to the model."""

    format: int
    digest: str
    files: dict[str, ListedFile]


def part_sizes(header_size: int, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Where a safetensors file is cut."""
    return header_size, *cut_parts(tensors, _LARGEST_PART)


def cut_parts(tensors: Iterable[Tensor], largest: int) -> Iterator[int]:
    return regroup((tensor.size for tensor in tensors), _SMALL_TENSOR, _LARGEST_GROUP, largest)


def regroup(sizes: Iterable[int], small: int, largest_group: int, largest_part: int) -> Iterator[int]:
    """Cuts at each tensor, within a large one, and around runs of those below `small`."""
    group = 0
    for size in sizes:
        if group and (size >= small or group + size > largest_group):
            yield group
            group = 0
        if size < small:
            group += size
        else:
            yield from (min(largest_part, size - at) for at in range(0, size, largest_part))
    if group:
        yield group


def digest_of(files: Mapping[str, ListedFile]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files, key=str.encode):
        file = files[path]
        fields = (path, str(file.size), file.sha256, ",".join(map(str, file.part_sizes)), file.part_digests)
        digest.update("".join(f"{field}\0" for field in fields).encode())
    return f"sha256:{digest.hexdigest()}"


def encode_list(files: Mapping[str, ListedFile]) -> bytes:
    """One line for each file. The same files always give the same bytes."""
    entries = (b"%b:%b" % (msgspec.json.encode(p), msgspec.json.encode(files[p])) for p in sorted(files))
    start = b'{"format":%d,"digest":"%b","files":{\n' % (FORMAT, digest_of(files).encode())
    data = start + b",\n".join(entries) + b"\n}}\n"
    _check_limits(data)
    return data


def _check_limits(data: bytes) -> None:
    limits.check(limits.text_size(data), limits.MAX_DIGEST_LIST_BYTES, f"bytes in {DIGEST_LIST}")
    limits.check(data.count(b"{") - 2, limits.MAX_KEYS, f"files in {DIGEST_LIST}")
    limits.check(data.count(b","), limits.MAX_PARTS, f"parts in {DIGEST_LIST}")


def parse_list(data: bytes) -> dict[str, ListedFile]:
    _check_limits(data)
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        if (version := msgspec.json.decode(data, type=_Format).format) != FORMAT:
            raise _invalid(f"it has format {version}, and this modelstage reads format {FORMAT}")
        found = msgspec.json.decode(data, type=_List)
    except (ValueError, RecursionError) as error:
        raise _invalid(str(error)) from None
    for path, file in found.files.items():
        too_long = len(path) > limits.MAX_SHARD_NAME  # Splitting it would take many times its size.
        if too_long or not is_safe(path) or path in EVIDENCE_FILES or not _is_sound(file):
            raise _invalid(f"its entry for {path[:300]!r} is malformed")
    if digest_of(found.files) != found.digest:
        raise _invalid("its entries do not give the digest that it states")
    return found.files


def _is_sound(file: ListedFile) -> bool:
    return (
        (len(file.sha256), len(file.part_digests)) == (_HEX_DIGITS, _HEX_DIGITS * len(file.part_sizes))
        and all(map(_HEX.fullmatch, (file.sha256, file.part_digests)))
        and (not file.part_sizes or sum(file.part_sizes) == file.size)
    )


def _invalid(fault: str) -> ModelstageError:
    return ModelstageError(
        Reason.DIGEST_LIST_INVALID,
        f"{DIGEST_LIST} cannot be used: {fault}.",
        "Restore it from a sound copy.",
        path=DIGEST_LIST,
    )
