"""Which tensor is in which shard, by the index and by the headers. Each name is in memory only once."""

import functools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.contents import shorten
from modelstage.model.headers import Tensor, tensor_names
from modelstage.model.json_files import invalid_json, standard_json

STALE_REMEDY = "If the index is out of date and the shards are right, pass --ignore-index."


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
