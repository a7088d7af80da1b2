"""The fetcher's decisions about {path: bytes}, without a store."""

import dataclasses
import hashlib
import json

import pytest

from modelstage import ModelstageError
from modelstage.model.headers import Header, header_length, parse_header, parse_index
from modelstage.model.layout import choose_layout
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.plan import Plan, main_shards, make_plan
from modelstage.model.skip_rules import Selection
from modelstage.model.small_files import check_small_files


def raw_shard(header, data=b""):
    """A safetensors file with any header, given as bytes or as a value for JSON."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensors_of(data, path="x.safetensors", size=None):
    size = size or len(data)
    return parse_header(data[: header_length(data, size, path)], size, path)


def decide(files, *, sizes=None, **selection):
    """The plan, with the review's warnings added. `sizes` gives listed sizes for files too large to build."""
    objects = {
        path: StoredObject(f"model/{path}", (sizes or {}).get(path, len(data)), hashlib.md5(data).hexdigest())
        for path, data in files.items()
    }
    folders = frozenset(path[: at + 1] for path in files for at, c in enumerate(path) if c == "/")
    layout = choose_layout(Listing(objects, folders), Selection(**selection))
    if layout is None:
        return None
    if layout.kind == "adapter":
        plan = Plan(layout.kind, layout.files, {}, layout.skipped, [])
    else:
        weight_map = parse_index(files[layout.index], layout.index) if layout.index else None
        paths = layout.candidates | main_shards(layout, weight_map)
        plan = make_plan(layout, weight_map, {p: _header(files[p], p, objects[p].size) for p in paths})
    warnings = check_small_files(plan, lambda path, count: files[path][:count])
    return dataclasses.replace(plan, warnings=plan.warnings + warnings)


def refusal(slug, files, **selection):
    """Checks that the files are refused for `slug`, with exit code 4, and returns the message."""
    with pytest.raises(ModelstageError) as caught:
        decide(files, **selection)
    assert (caught.value.reason.slug, caught.value.reason.exit_code) == (slug, 4), caught.value
    return caught.value.message


def without(files, *paths):
    return {path: data for path, data in files.items() if path not in paths}


def _header(data, path, size):
    try:
        return Header.of(data[: header_length(data, size, path)], tensors_of(data, path, size))
    except ModelstageError as error:
        return error
