"""The same weights again under a label, as `model.fp16.safetensors` is beside `model.safetensors`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from modelstage.errors import ModelstageError
from modelstage.model.tensor_index import Header

VARIANT = "another variant of the weights"

_PRECISION = re.compile(r"(b?fp?|b?float|int|[mn][xv]fp|nf|q)\d+(_\w+)?|\d+bit|half", re.IGNORECASE)
_STEM = r"(?P<stem>(?:.*/)?(?:adapter_model|model|consolidated))"
_NUMBER = r"(?:-\d+-of-\d+)?"
_PLAIN = re.compile(rf"{_STEM}(?:\.safetensors)?{_NUMBER}\.safetensors")
_SHARD = re.compile(
    rf"{_STEM}{_NUMBER}(?:\.(?!safetensors)|[-_](?=(?i:{_PRECISION.pattern})[-.]))"
    rf"(?P<label>\w+){_NUMBER}\.safetensors"
)
_INDEX = re.compile(
    r"model\.(?:safetensors\.index\.(\w+)|safetensors\.(\w+)\.index|(\w+)\.safetensors\.index)\.json"
)


def variants_by_name(paths: Collection[str]) -> list[str]:
    """Of files that are staged whole, those that a precision tells from a plain one in the same folder."""
    plain = {match["stem"] for path in paths if (match := _PLAIN.fullmatch(path))}
    labelled = filter(None, map(_SHARD.fullmatch, paths))
    return [match[0] for match in labelled if match["stem"] in plain and _PRECISION.fullmatch(match["label"])]


def variants_by_tensors(
    headers: Mapping[str, Header | ModelstageError], indexed: Collection[str], files: Collection[str]
) -> set[str]:
    """The shards that repeat the plain set, and their indexes. A name alone could also be that of a part."""
    plain = list(indexed) or list(filter(_PLAIN.fullmatch, headers))
    shards: dict[str, list[str]] = defaultdict(list)
    for path in headers.keys() - plain:
        if match := _SHARD.fullmatch(path):
            shards[match["label"]].append(path)
    if not plain or not shards:
        return set()

    indexes = {path: match[match.lastindex or 0] for path in files if (match := _INDEX.fullmatch(path))}
    names = {name for path in plain if isinstance(header := headers[path], Header) for name in header.names}
    labels = set()
    for label, paths in shards.items():
        sound = [header for path in paths if isinstance(header := headers[path], Header)]
        shared = sum(name in names for header in sound for name in header.names)
        unfinished = len(sound) < len(paths) or 0 < sum(len(header.names) for header in sound) <= 2 * shared
        if 2 * shared > len(names) or (_PRECISION.fullmatch(label) and unfinished):
            labels.add(label)
    return {path for label in labels for path in shards[label]} | {p for p in indexes if indexes[p] in labels}
