"""The digest list and the model's digest, which must never change for the same bytes."""

import hashlib
import itertools
import json
import tracemalloc
from pathlib import Path

import blake3
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import CRCS, Check
from modelstage.integrity.digest_list import ListedFile, digest_of, encode_list, parse_list, part_sizes
from modelstage.model import limits
from modelstage.model.headers import Tensor
from modelstage.model.paths import is_safe
from modelstage.system.sizes import KIB, MIB

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

FROZEN = Path(__file__).with_name("digest-list-format-1.json").read_bytes()
FROZEN_DIGEST = "sha256:613bda7bd18e77b7518ea1f0005ab05f8f10104ad4004fa61911e5c1ef1974df"
HEX = "ab" * 32


def listed(*parts):
    data = b"".join(parts)
    cut = (tuple(map(len, parts)), "".join(blake3.blake3(part).hexdigest() for part in parts))
    return ListedFile(len(data), hashlib.sha256(data).hexdigest(), *(cut if len(parts) > 1 else ()))


FILES = {
    "é/empty": listed(),
    "model.safetensors": listed(b"header", b"weights"),
    "config.json": listed(b"{}"),
}


def refusal(data):
    with pytest.raises(ModelstageError) as caught:
        parse_list(data)
    return caught.value


def test_format_1_is_read_and_written_as_it_always_was():
    assert parse_list(FROZEN) == FILES
    assert parse_list(b"\xef\xbb\xbf" + FROZEN.replace(b"\n", b"\r\n")) == FILES
    assert encode_list(FILES) == FROZEN
    assert digest_of(FILES) == FROZEN_DIGEST


def test_an_auditor_can_compute_the_digest_from_the_json():
    text = ""
    for path, file in sorted(json.loads(FROZEN)["files"].items()):
        sizes = ",".join(str(size) for size in file.get("part_sizes", []))
        text += f"{path}\0{file['size']}\0{file['sha256']}\0{sizes}\0{file.get('part_digests', '')}\0"
    assert "sha256:" + hashlib.sha256(text.encode()).hexdigest() == FROZEN_DIGEST


def test_the_digest_covers_every_field_and_the_name():
    variants = [
        {"a": ListedFile(3, HEX, (1, 2), HEX * 2)},
        {"b": ListedFile(3, HEX, (1, 2), HEX * 2)},
        {"a": ListedFile(4, HEX, (1, 2), HEX * 2)},
        {"a": ListedFile(3, HEX[::-1], (1, 2), HEX * 2)},
        {"a": ListedFile(3, HEX, (2, 1), HEX * 2)},
        {"a": ListedFile(3, HEX, (1, 2), HEX + HEX[::-1])},
    ]
    assert len(set(map(digest_of, variants))) == len(variants)


def test_parts_become_checks_and_a_plain_file_is_one_part():
    assert list(FILES["model.safetensors"].parts()) == [
        Check(0, 6, "blake3", blake3.blake3(b"header").digest()),
        Check(6, 13, "blake3", blake3.blake3(b"weights").digest()),
    ]
    assert list(FILES["config.json"].parts()) == [Check(0, 2, "sha256", hashlib.sha256(b"{}").digest())]


def cut(sizes):
    offsets = itertools.accumulate(sizes, initial=8)
    return part_sizes(8, [Tensor("t", "U8", (n,), at, n) for n, at in zip(sizes, offsets, strict=False)])


@pytest.mark.parametrize(
    ("tensors", "parts"),
    [
        ([], []),
        ([0, 0], []),
        ([16 * MIB], [16 * MIB]),
        ([32 * MIB + 1, 5], [16 * MIB, 16 * MIB, 1, 5]),
        ([64 * KIB, 64 * KIB], [64 * KIB, 64 * KIB]),
        ([64 * KIB - 1, 1], [64 * KIB]),
        ([1, 0, 2, MIB, 4], [3, MIB, 4]),
        ([32 * KIB] * 8 + [1], [256 * KIB, 1]),
        ([60 * KIB] * 5, [240 * KIB, 60 * KIB]),
    ],
)
def test_the_cutting_rules_stay_as_they_are(tensors, parts):
    assert cut(tensors) == (8, *parts)


@seeded
@given(st.lists(st.integers(0, 65 * KIB) | st.integers(0, 40 * MIB), max_size=30))
def test_parts_cover_the_file_and_a_large_tensor_shares_none(sizes):
    parts = cut(sizes)
    edges = set(itertools.accumulate(parts))

    assert sum(parts) == 8 + sum(sizes)
    assert all(0 < part <= 16 * MIB for part in parts)
    for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=8)):
        if end - start >= 64 * KIB:
            assert {start, end} <= edges
        else:
            assert not [edge for edge in edges if start < edge < end]


def test_a_flipped_bit_changes_nothing_or_is_named():
    reasons = set()
    for bit in range(8 * len(FROZEN)):
        damaged = bytearray(FROZEN)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            assert parse_list(bytes(damaged)) == FILES, bit
        except ModelstageError as error:
            reasons.add((error.reason, error.facts["path"]))
    assert reasons == {(Reason.DIGEST_LIST_INVALID, "modelstage.digests.json")}


@seeded
@given(
    st.dictionaries(
        st.text(min_size=1).filter(is_safe).map("folder/{}".format),
        st.lists(st.binary(min_size=1, max_size=4), max_size=3),
        max_size=4,
    )
)
def test_any_files_survive_the_list_in_any_order(contents):
    files = {path: listed(*parts) for path, parts in contents.items()}
    assert parse_list(encode_list(files)) == files
    assert encode_list(dict(reversed(files.items()))) == encode_list(files)


@seeded
@given(st.integers(0, len(FROZEN)), st.integers(0, 80), st.text('{}[]",:-019e.\\u', max_size=6))
def test_an_edit_changes_nothing_or_is_named(at, length, text):
    try:
        result = parse_list(FROZEN[:at] + text.encode() + FROZEN[at + length :])
    except ModelstageError as error:
        result = error.reason
    assert result in (FILES, Reason.DIGEST_LIST_INVALID)


@pytest.mark.parametrize(
    ("path", "file"),
    [
        *((path, listed()) for path in ("", "../a", "/a", "a\0", "model.sig", "modelstage.digests.json")),
        ("a", ListedFile(-1, HEX)),
        ("a", ListedFile(1, HEX.upper())),
        ("a", ListedFile(1, HEX[2:])),
        ("a", ListedFile(1, HEX, (), HEX)),
        ("a", ListedFile(3, HEX, (1, 2), HEX)),
        ("a", ListedFile(3, HEX, (1, 1), HEX * 2)),
        ("a", ListedFile(3, HEX, (3, 0), HEX * 2)),
        ("a", ListedFile(3, HEX, (3,), "x" * 64)),
    ],
)
def test_an_unsound_entry_is_refused_though_the_digest_matches(path, file):
    assert refusal(encode_list({path: file})).reason is Reason.DIGEST_LIST_INVALID


def test_a_later_format_is_named_whatever_it_holds():
    assert "it has format 2" in refusal(b'{"format":2,"files":[]}').problem


def test_the_size_limit_is_exact():
    largest = FROZEN.ljust(limits.MAX_DIGEST_LIST_BYTES - limits.text_size(FROZEN) + len(FROZEN))
    assert parse_list(largest) == FILES
    assert refusal(largest + b" ").reason is Reason.LIMIT_EXCEEDED


def test_the_most_files_are_read_and_one_more_is_neither_read_nor_written():
    files = dict.fromkeys(map(str, range(limits.MAX_KEYS)), listed())
    data = encode_list(files)

    assert len(parse_list(data)) == limits.MAX_KEYS
    assert "Too many files" in refusal(data.replace(b"\n", b'"more":{},', 1)).problem
    with pytest.raises(ModelstageError, match="Too many files"):
        encode_list(files | {"more": listed()})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: FROZEN.replace(b"[6,", b"[" + b"999," * limits.MAX_PARTS), Reason.LIMIT_EXCEEDED),
        (lambda: b'{"format":1,"other":' + b"[" * MIB, Reason.DIGEST_LIST_INVALID),
        (lambda: FROZEN.replace(b"config.json", b"ab/" * MIB), Reason.DIGEST_LIST_INVALID),
        (lambda: FROZEN.replace(b'"size":2', b'"size":' + b"9" * MIB), Reason.DIGEST_LIST_INVALID),
    ],
    ids=["parts", "nesting", "path", "number"],
)
def test_a_list_that_would_fill_memory_is_refused_with_little(make, reason):
    data = make()
    tracemalloc.start()
    try:
        assert refusal(data).reason is reason
        assert tracemalloc.get_traced_memory()[1] < 3 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "expected"), [("crc32", 0xCBF43926), ("crc32c", 0xE3069283), ("crc64nvme", 0xAE8B14860A799888)]
)
def test_each_crc_gives_its_published_check_value_however_it_is_split(name, expected):
    crc, data = CRCS[name], b"123456789"
    for at in range(len(data) + 1):
        first, second = data[:at], data[at:]
        assert crc.of(second, crc.of(first)) == expected
        assert crc.combine(crc.of(first), crc.of(second), len(second)) == expected
