"""The header parser accepts exactly what the safetensors library accepts, and finds the same bytes."""

import json
import math

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage import ModelstageError
from tests.fetcher.model.planning import raw_shard, tensors_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
BITS = {"F4": 4, "F6_E2M3": 6, "BOOL": 8, "F8_E4M3": 8, "BF16": 16, "I32": 32, "F64": 64, "C64": 64}
ENTRY = b'{"dtype":"U8","shape":[2],"data_offsets":[0,2]}'
SCALARS = st.sampled_from(
    [None, True, -1, 0, 1, 2, 8, 1.0, 2**63, 2**64 - 1, 2**64, "", "F32", "f32", {}, []]
)


def theirs(data):
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError:
        return None
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in tensors}


def ours(data):
    try:
        tensors = tensors_of(data)
    except ModelstageError:
        return None
    return {t.name: (t.dtype, t.shape, data[t.offset : t.offset + t.size]) for t in tensors}


@st.composite
def sound(draw):
    """A header, with its entries in any order, and the data that it describes."""
    entries, end = [], 0
    for name in draw(st.lists(st.text(max_size=4), unique=True, max_size=4)):
        dtype = draw(st.sampled_from(sorted(BITS)))
        shape = draw(st.lists(st.integers(0, 3), max_size=3)) + [4] * (BITS[dtype] < 8)
        start, end = end, end + math.prod(shape) * BITS[dtype] // 8
        entries.append((name, {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}))
    entries += draw(st.sampled_from([[], [("__metadata__", {"format": "pt"})], [("__metadata__", None)]]))
    return dict(draw(st.permutations(entries))), bytes(number % 251 for number in range(end))


@seeded
@given(sound(), st.booleans(), st.text(" \n", max_size=7))
def test_a_sound_file_gives_the_same_tensors(file, escaped, padding):
    data = raw_shard((json.dumps(file[0], ensure_ascii=escaped) + padding).encode(), file[1])
    assert ours(data) == theirs(data) is not None


@seeded
@given(sound().filter(lambda file: any(file[0].values())), st.data())
def test_a_changed_field_gets_the_same_verdict(file, data):
    entry = data.draw(st.sampled_from([entry for entry in file[0].values() if entry]))
    field = data.draw(st.sampled_from(["dtype", "shape", "data_offsets", "extra"]))
    entry[field] = data.draw(SCALARS | st.lists(SCALARS | st.integers(0, 16), max_size=3))
    assert ours(raw_shard(*file)) == theirs(raw_shard(*file))


@seeded
@given(sound(), st.data())
def test_changed_bytes_get_the_same_verdict(file, data):
    whole = raw_shard(*file)
    at = data.draw(st.integers(0, len(whole)))
    new = data.draw(st.binary(max_size=2) | st.text('0129-e. "\\,{}[]', max_size=2).map(str.encode))
    changed = whole[:at] + new + whole[at + data.draw(st.integers(0, 2)) :]
    assert ours(changed) == theirs(changed)


@pytest.mark.parametrize(
    "header",
    [
        b' {"a":%s}',
        b'\xef\xbb\xbf{"a":%s}',
        b'{"a":%s}\0\0',
        b'{"a":%s,}',
        b'{"\xff":%s}',
        b'{"\\ud800":%s}',
        b'{"a":{"dtype":"I8","shape":[2],"data_offsets":[0,2]},"a":%s}',
        b'{"__metadata__":{"n":1},"a":%s}',
        b'{"__metadata__":{},"a":%s}',
        b"[%s]",
    ],
)
def test_an_odd_header_gets_the_same_verdict(header):
    data = raw_shard(header % ENTRY, b"xy")
    assert ours(data) == theirs(data)


def test_every_dtype_that_the_library_knows_is_known_with_its_width():
    with pytest.raises(safetensors.SafetensorError) as caught:
        safetensors.deserialize(raw_shard(b'{"a":%s}' % ENTRY.replace(b"U8", b"?"), b"xy"))
    dtypes = str(caught.value).partition("expected one of")[2].split("`")[1::2]
    assert len(dtypes) >= 20
    for dtype in dtypes:
        files = [
            raw_shard({"a": {"dtype": dtype, "shape": [8], "data_offsets": [0, size]}}, bytes(size))
            for size in (4, 6, 8, 16, 32, 64)
        ]
        assert list(map(ours, files)) == list(map(theirs, files))
        assert any(map(ours, files)), dtype


@pytest.mark.parametrize(
    ("offsets", "fault"), [([1, 3], "overlaps"), ([3, 5], "follows a gap"), ([2, 5], "needs 2 bytes")]
)
def test_bad_offsets_are_named_with_the_tensor(offsets, fault):
    header = {"a": json.loads(ENTRY), "b": json.loads(ENTRY) | {"data_offsets": offsets}}
    with pytest.raises(ModelstageError, match=f"^shard_corrupt: .*'b' {fault}"):
        tensors_of(raw_shard(header, bytes(offsets[1])))
