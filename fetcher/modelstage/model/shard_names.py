"""What shards' names say: their numbers, as in `model-00002-of-00004`, and labels, as in `model.fp16`.

Real checkpoints count from 0 or from 1, gpt-oss has 0 to N of N, and some have fewer than their names say.
So where an index lists the shards, the numbers only raise a doubt, which the tensors must bear out.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.model import stages
from modelstage.model.headers import Header

VARIANT = "another variant of the weights"

_NUMBERED = re.compile(r"(.*)[-_.](\d+)[-_]of[-_](\d+)(\.\w+)?\.safetensors")
_TOTAL_SIZE = re.compile(rb'"total_size"\s*:\s*(\d{1,20})')

_PRECISION = re.compile(r"(b?fp?|b?float|int|[mn][xv]fp|nf|q)\d+(_\w+)?|\d+bit|half", re.IGNORECASE)
_STEM = r"(?P<stem>(?:.*/)?(?:adapter_model|model|consolidated))"
_COUNT = r"(?:-\d+-of-\d+)?"
_PLAIN = re.compile(rf"{_STEM}(?:\.safetensors)?{_COUNT}\.safetensors")
_SHARD = re.compile(
    rf"{_STEM}{_COUNT}(?:\.(?!safetensors)|[-_](?=(?i:{_PRECISION.pattern})[-.]))"
    rf"(?P<label>\w+){_COUNT}\.safetensors"
)
_INDEX = re.compile(
    r"model\.(?:safetensors\.index\.(\w+)|safetensors\.(\w+)\.index|(\w+)\.safetensors\.index)\.json"
)


def set_of(path: str) -> tuple[str, int] | None:
    """The name and the count that the shards of one save have in common."""
    match = _NUMBERED.fullmatch(path)
    return (match[1], int(match[3])) if match else None


def check_all_there(
    headers: Mapping[str, Header], others: Iterable[str], index: bytes | None, config: Mapping[str, Any]
) -> None:
    """`others` are the files that are no main shards, and `index` is the start of the index."""
    numbered = [path for path in headers if set_of(path)]
    sets = set(map(set_of, numbered))
    absent, found = _absent([*numbered, *(path for path in others if set_of(path) in sets)])
    # Shards 0 and 1 of 2 are a whole set, or gpt-oss without its last.
    if index is None and (lack := found or (numbered and _missing_tensors(headers, config))):
        remedy = "Upload the missing shards. If these are all, upload their index or number them correctly."
        raise ModelstageError(Reason.SHARD_MISSING, f"No index is in use, and {lack}.", remedy)
    if index is None or not absent:
        return
    if lack := _missing_tensors(headers, config) or _lost_bytes(headers, index, absent, config):
        remedy = "Upload the missing shards, and the index that was saved with them."
        raise ModelstageError(Reason.SHARD_MISSING, f"The index is incomplete: {found}, and {lack}.", remedy)


def _absent(paths: Collection[str]) -> tuple[int, str]:
    """How many shards the names miss, and that in words."""
    numbers: dict[str, set[int]] = defaultdict(set)
    counts: dict[str, int] = defaultdict(int)
    for match in filter(None, map(_NUMBERED.fullmatch, paths)):
        numbers[match[1]].add(int(match[2]))
        counts[match[1]] = max(counts[match[1]], int(match[3]))
    for stem, present in numbers.items():
        first = min(*present, 1)
        due = max(counts[stem], max(present) - first + 1)
        if len(present) < due:
            gap = next(number for number in itertools.count(first) if number not in present)
            return due - len(present), f"only {len(present)} of {due} shards are there: number {gap} is not"
    return 0, ""


def _missing_tensors(headers: Mapping[str, Header], config: Mapping[str, Any]) -> str | None:
    layers = {stages.layer_of(name) for header in headers.values() for name in header.names}
    count = stages.text_config(config).get("num_hidden_layers")
    numbers = [layer for layer in layers if layer is not None]
    due = count if type(count) is int else max(numbers, default=0)
    gap = next(layer for layer in itertools.count() if layer not in layers)
    # A draft that was cut out of its model has only layers beyond the model's.
    return f"no shard has layer {gap}" if gap < due and min(numbers, default=due) < due else None


def _lost_bytes(
    headers: Mapping[str, Header], index: bytes, absent: int, config: Mapping[str, Any]
) -> str | None:
    """Real totals may count a draft that was left out, or be those of the weights before quantization."""
    has_a_draft = any(map(stages.text_config(config).get, stages.DRAFT_COUNTS))
    if has_a_draft or not (total := _TOTAL_SIZE.search(index)):
        return None
    sizes = [header.bytes_by_dtype.total() for header in headers.values()]
    headers_too = sum(len(header.raw) for header in headers.values())  # Some tools add up the files' sizes.
    lost = int(total[1]) - sum(sizes)
    plausible = 0 < lost <= 2 * absent * max(sizes) and lost != headers_too
    return f"its total_size counts {lost} bytes more than they have" if plausible else None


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
