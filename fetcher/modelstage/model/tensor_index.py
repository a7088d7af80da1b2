"""Which tensor is in which shard, by the index and by the headers."""

import posixpath
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from modelstage.errors import ModelstageError, Reason
from modelstage.model import contents, limits
from modelstage.model.headers import Tensor

STALE_REMEDY = "If the index is out of date and the shards are right, pass --ignore-index."


@dataclass(frozen=True)
class Header:
    """What planning needs of a shard's header. Whole tensor lists would take several times the memory."""

    raw: bytes
    names: list[str]
    bytes_by_dtype: Counter[str]
    largest: Tensor | None

    @classmethod
    def of(cls, raw: bytes, tensors: list[Tensor]) -> "Header":
        by_dtype: Counter[str] = Counter()
        for tensor in tensors:
            by_dtype[tensor.dtype] += tensor.size
        largest = max(tensors, key=lambda tensor: tensor.size, default=None)
        return cls(raw, [tensor.name for tensor in tensors], by_dtype, largest)


def parse_index(data: bytes, path: str) -> dict[str, str]:
    """Which shard each tensor is in."""
    index = contents.load_json(data, path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if (
        not weight_map
        or not isinstance(weight_map, dict)
        or not all(isinstance(v, str) for v in weight_map.values())
    ):
        raise contents.invalid_json(path, "it has no weight_map from tensor names to file names")
    limits.check(len(weight_map), limits.MAX_TENSORS, f"tensors in {path}")
    normal = {shard: sys.intern(posixpath.normpath(shard)) for shard in set(weight_map.values())}
    return {name: normal[shard] for name, shard in weight_map.items()}


def assign_tensors(
    headers: Mapping[str, Header], weight_map: Mapping[str, str], index: str | None
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each tensor's one shard, and for each shard the copies that the index overrules."""
    homes: dict[str, str] = {}
    skips = defaultdict(list)
    for path, header in headers.items():
        for name in header.names:
            if weight_map.get(name, path) != path:
                skips[path].append(name)
            elif homes.setdefault(name, path) != path:
                raise ModelstageError(
                    Reason.DUPLICATE_TENSOR,
                    f"Tensor {name!r} is in both {homes[name]} and {path}, and no index says which is right.",
                    "Delete or --exclude the stale file, or upload the index.",
                    path=path,
                )
    if lost := [name for name in weight_map if name not in homes]:
        raise ModelstageError(
            Reason.INDEX_STALE,
            f"{index} puts tensor {lost[0]!r} in {weight_map[lost[0]]}, but it is not there "
            f"({len(lost)} of {len(weight_map)} tensors are misplaced).",
            f"Upload the shards and index of one revision. {STALE_REMEDY}",
            path=weight_map[lost[0]],
        )
    return homes, skips
