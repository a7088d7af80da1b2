"""The bytes that are handed over are the ones that the evidence names, whatever happened on the way."""

import contextlib
import dataclasses
import hashlib
import itertools
import random

import pytest
import safetensors.numpy
from numpy.random import default_rng

from modelstage import ModelstageError, Reason, stage
from modelstage.status.progress import Progress
from modelstage.status.summary import summarise
from modelstage.streaming.tensors import Rank
from modelstage.streaming.tuning import WINDOW
from modelstage.system.sizes import KIB, MIB
from modelstage_vllm import stream_weights
from testbed import faults
from testbed.checkpoints import (
    checkpoint,
    hash_tensors,
    header_of,
    read_files,
    shard_names,
    small_files,
    tensor_hashes,
    write_files,
)
from testbed.evidence import digest, flip_in_transit, flipped, reads_byte, sealed, upload_with_crc
from testbed.pieces import fill_head_start, pieces_of
from testbed.signatures import key_pair, reference_sign
from tests.fetcher.outcomes import logged
from tests.server.streaming.load import stream_model

CHECKS = {
    "crc64nvme": "crc64nvme",
    "crc32c": "crc32c",
    "composite": "crc32",
    "list": "digest_list",
    "signed list": "digest_list",
    "signature": "signature",
    "signed ranges": "signature",
}
MAIN = ["composite", "list", "signature"]
SHARD, BYTE = "model-00002-of-00002.safetensors", 7 * MIB


@pytest.fixture(scope="module")
def files():
    return checkpoint(shards=2, tensors_per_shard=4, tensor_bytes=3 * MIB)


@pytest.fixture
def publish(minio, bucket, relay, setenv, tmp_path):
    """publish(files, kind) stages a model with that evidence. `stored` is put in place of the files."""
    setenv(relay.env)
    private, public = key_pair(tmp_path)

    def publish(files, kind, stored=None, **options):
        if kind in ("signature", "signed ranges"):
            size = 5 * MIB if kind == "signed ranges" else None
            reference_sign(write_files(files, tmp_path / "signed"), private, shard_size=size)
            files = read_files(tmp_path / "signed")
        elif "list" in kind:
            files = sealed(files, private if "sign" in kind else None)
        if "sign" in kind:
            options["signed_by"] = public
        plain = kind == "none" or "list" in kind or "sign" in kind
        uri = bucket.upload(files | (stored or {})) if plain else upload_with_crc(bucket, files, kind)
        staged = stage(uri, tmp_path / "model", **options)
        relay.requests.clear()
        return staged

    return publish


def load(staged, wanted=None, **options):
    """The tensors in the order that they came, and what /status says of them."""
    tensors = list(stream_model(staged, progress := Progress(), wanted=wanted, **options))
    return tensors, summarise(progress.all_records())


def counts(status):
    (found,) = status.integrity
    return found.check, found.verified_bytes, found.unverified_bytes


@pytest.mark.parametrize("kind", [kind for kind in CHECKS if kind != "signed ranges"])
def test_a_bit_that_flips_once_in_transit_is_read_again_before_it_is_handed_over(kind, publish, files, relay):
    if "list" not in kind:
        files = checkpoint(shards=2, tensors_per_shard=1, tensor_bytes=12 * MIB)  # A shard is one piece.
    staged = publish(files, kind)
    rule = relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE), times=1)
    tensors, status = load(staged)
    assert (rule.hits, hash_tensors(tensors)) == (1, tensor_hashes(files))
    assert counts(status) == (CHECKS[kind], 24 * MIB, 0)
    assert status.retries == {"content_mismatch": 1}
    assert relay.bytes_sent() // MIB == 24 + (3 if "list" in kind else 12)


@pytest.mark.parametrize("kind", ["crc64nvme", "composite", "signature", "signed ranges"])
def test_damage_that_shows_only_after_a_piece_was_handed_over_is_named(kind, publish, files, relay, setenv):
    staged, delivered = publish(files, kind), []
    setenv({WINDOW: 6 * MIB})
    relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE), times=1)
    with pytest.raises(ModelstageError, match=rf"^content_mismatch: .*{SHARD}.*too late.*modelstage seal"):
        delivered.extend(stream_model(staged))
    assert 4 < len(hash_tensors(delivered)) < 8


@pytest.mark.parametrize("kind", MAIN)
def test_a_bit_that_flips_each_time_is_named(kind, publish, files, relay, bucket):
    staged, delivered = publish(files, kind), []
    relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE))
    with pytest.raises(ModelstageError) as caught:
        delivered.extend(stream_model(staged))
    error, start = caught.value, len(header_of(files[SHARD]))
    first, last = (start + 6 * MIB, start + 9 * MIB - 1) if kind == "list" else (0, len(files[SHARD]) - 1)
    assert (error.reason, error.reason.exit_code) == (Reason.CONTENT_MISMATCH, 4)
    assert error.facts == {
        "uri": bucket.uri(f"model/{SHARD}"),
        "path": SHARD,
        "byte_range": f"{first}-{last}",
    }
    assert f"Bytes {first}-{last} of {bucket.uri(f'model/{SHARD}')}" in error.problem
    assert kind != "list" or hash_tensors(delivered).items() < tensor_hashes(files).items()


@pytest.mark.parametrize("kind", ["list", "signature"])
def test_a_bit_that_is_flipped_in_the_bucket_ends_the_load(kind, publish, files):
    staged = publish(files, kind, {SHARD: flipped(files[SHARD], -1)})
    with pytest.raises(
        ModelstageError, match=rf"^content_mismatch: .*{SHARD}.* (A second read|That showed too late)"
    ):
        load(staged)


def test_under_a_third_partys_signature_a_header_is_verified_even_if_no_tensor_is_wanted(publish, files):
    staged = publish(files, "signature", {SHARD: files[SHARD].replace(b"F32", b"I32", 1)})
    with pytest.raises(ModelstageError, match=rf"^content_mismatch: .*{SHARD}"):
        load(staged, lambda name: ".0." in name)


@pytest.mark.parametrize("kind", MAIN)
def test_a_piece_that_is_damaged_in_head_start_is_read_from_the_store(kind, publish, files, relay, tmp_path):
    staged = publish(files, kind)
    piece = fill_head_start(tmp_path / "head-start", staged, files) / pieces_of(staged, SHARD)[2].name
    piece.write_bytes(flipped(piece.read_bytes(), MIB))
    tensors, status = load(staged, head_start_dir=tmp_path)
    assert hash_tensors(tensors) == tensor_hashes(files)
    assert (status.ranks["0"].head_start_bytes, relay.bytes_sent() // MIB) == (21 * MIB, 3)


def test_under_a_demand_a_write_to_head_start_does_not_reach_a_verified_tensor(publish, files, tmp_path):
    staged = publish(files, "signed list")
    buffer = fill_head_start(tmp_path / "head-start", staged, files)
    with (buffer / pieces_of(staged, SHARD)[0].name).open("r+b", buffering=0) as piece:
        stream = stream_model(staged, progress := Progress(), head_start_dir=tmp_path)
        tensors = [next(stream)]
        while tensors[-1][0].encode() not in header_of(files[SHARD]):
            tensors.append(next(stream))
        piece.write(bytes(MIB))
    assert hash_tensors([*tensors, *stream]) == tensor_hashes(files)
    assert progress.snapshot().load.head_start_bytes == 24 * MIB


def test_a_store_that_hides_its_parts_neither_refuses_nor_excuses_a_shard(publish, files, relay):
    staged = publish(files, "composite")
    rule = relay.inject(faults.response_headers({"x-amz-mp-parts-count": None}))
    assert counts(load(staged)[1]) == ("none", 0, 24 * MIB)
    relay.heal(rule)
    relay.inject(faults.answer(403), when=lambda request: request.query.get("partNumber") == "2")
    relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE))
    with pytest.raises(ModelstageError, match=r"^content_mismatch: "):
        load(staged)


@pytest.mark.parametrize(
    ("kind", "verify", "read", "expected"),
    [
        ("crc32c", "auto", 24, ("crc32c", 15 * MIB, 0)),
        ("crc32c", "require", 24, ("crc32c", 15 * MIB, 0)),
        ("list", "auto", 15, ("digest_list", 15 * MIB, 0)),
        ("signed list", "auto", 15, ("digest_list", 15 * MIB, 0)),
        ("signature", "auto", 24, ("signature", 15 * MIB, 0)),
        ("none", "auto", 15, ("none", 0, 15 * MIB)),
    ],
)
def test_a_rank_that_skips_reads_what_the_checks_of_its_tensors_cover(
    kind, verify, read, expected, publish, files, relay
):
    def wanted(name):
        return int(name.split(".")[2]) in (0, 1, 2, 3, 6)

    tensors, status = load(publish(files, kind, verify=verify), wanted)
    assert hash_tensors(tensors) == {
        name: value for name, value in tensor_hashes(files).items() if wanted(name)
    }
    assert (relay.bytes_sent(faults.from_streamer), counts(status)) == (read * MIB, expected)


def test_a_model_that_writes_to_its_tensors_is_not_taken_for_damage(publish, files):
    progress = Progress()
    for _, tensor in stream_model(publish(files, "signature"), progress=progress):
        tensor.zero_()
    status = summarise(progress.all_records())
    assert (counts(status), status.retries) == (("signature", 24 * MIB, 0), {})


def test_a_stream_that_resumes_is_still_verified(publish, files, relay, setenv):
    staged = publish(files, "composite")
    setenv({"RUNAI_STREAMER_MEMORY_LIMIT": 6 * MIB})
    relay.inject(faults.error(403, "AccessDenied"), when=faults.from_streamer, skip=2, times=1)
    tensors, status = load(staged)
    assert hash_tensors(tensors) == tensor_hashes(files)
    assert (counts(status), status.retries) == (("crc32", 24 * MIB, 0), {"stream_failed": 1})


def test_a_composite_of_unequal_parts_refuses_no_sound_model(minio, bucket, setenv, tmp_path):
    files = checkpoint(shards=1, tensors_per_shard=6, tensor_bytes=3 * MIB)
    setenv(minio.env)
    uri = upload_with_crc(bucket, files, "composite", parts=(7 * MIB, 5 * MIB, 7 * MIB))
    tensors, status = load(stage(uri, tmp_path))
    assert (hash_tensors(tensors), counts(status)) == (tensor_hashes(files), ("none", 0, 18 * MIB))
    with pytest.raises(ModelstageError, match=r"^evidence_missing: "):
        list(stream_weights(tmp_path, verify="require"))


@pytest.mark.parametrize(("name", "check"), [("seaweedfs", "none"), ("moto", "crc32")])
def test_stores_that_drop_or_mislabel_a_composite_refuse_nothing(
    name, check, request, files, setenv, tmp_path
):
    store = request.getfixturevalue(name)
    setenv(store.env)
    tensors, status = load(stage(upload_with_crc(store.bucket(), files, "composite"), tmp_path))
    assert (hash_tensors(tensors), counts(status)[0], status.retries) == (tensor_hashes(files), check, {})


def test_a_list_finds_a_flipped_bit_on_seaweedfs_and_in_a_folder(seaweedfs, files, setenv, tmp_path):
    setenv(seaweedfs.env)
    damaged = sealed(files) | {SHARD: flipped(files[SHARD], BYTE)}
    for source in (seaweedfs.bucket().upload(damaged), write_files(damaged, tmp_path)):
        with pytest.raises(
            ModelstageError, match=rf"^content_mismatch: .*{SHARD}.*modelstage\.digests\.json"
        ):
            list(stream_weights(source))
        assert hash_tensors(stream_weights(source, verify="off")) == tensor_hashes(damaged)


def test_each_load_ends_with_one_event_that_says_what_was_proved(publish, files, caplog):
    staged = publish(files, "signed list")
    caplog.clear()
    list(stream_model(staged))
    (event,) = logged(caplog, "loaded")
    assert event.pop("signer").startswith("key:sha256:")
    assert event == {
        "event": "loaded",
        "level": "info",
        "rank": "0",
        "source": staged.manifest.source,
        "revision": staged.revision,
        "digest": digest(files),
        "check": "digest_list",
        "verified_bytes": 24 * MIB,
        "unverified_bytes": 0,
        "unverified_file_bytes": 0,
        "verified_file_bytes": sum(
            len(data) for path, data in files.items() if path not in shard_names(files)
        ),
    }


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 14))])
def test_any_sizes_and_any_skipping_find_any_flip(seed, publish, relay):

    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 700, 40 * KIB, 64 * KIB, 300 * KIB]) for _ in range(150)] + [17 * MIB]
    rng.shuffle(sizes)
    arrays = {f"t{n:03}": default_rng(n).integers(0, 255, size, "uint8") for n, size in enumerate(sizes)}
    files = small_files() | {"model.safetensors": safetensors.numpy.save(arrays)}
    staged = publish(files, ["list", "signed ranges"][seed % 2])
    wanted = {name for name in arrays if rng.random() < 0.6}
    victim = rng.choice([t for t in staged.reads()[0].tensors if t.size and t.name in wanted])
    at = victim.offset + rng.randrange(victim.size)
    rule = relay.inject(flip_in_transit(at), when=reads_byte("model.safetensors", at), times=1)
    if seed % 2:  # A signed range shares its pieces with its neighbours, and is not read again.
        with pytest.raises(ModelstageError, match=rf"^content_mismatch: Bytes {at - at % (5 * MIB)}-"):
            load(staged, wanted.__contains__)
    tensors, status = load(staged, wanted.__contains__)
    assert hash_tensors(tensors) == {
        name: value for name, value in tensor_hashes(files).items() if name in wanted
    }
    assert (rule.hits, counts(status)[2]) == (1, 0)
    assert status.retries == ({} if seed % 2 else {"content_mismatch": 1})


def test_a_staged_header_that_is_not_the_stores_is_named(publish, files):
    staged = publish(files, "crc32c")
    path, manifest = staged.path / SHARD, staged.manifest
    path.write_bytes(header := path.read_bytes().replace(b"F32", b"I32", 1))
    entry = dataclasses.replace(manifest.files[SHARD], sha256=hashlib.sha256(header).hexdigest())
    edited = dataclasses.replace(manifest, files=manifest.files | {SHARD: entry})
    with pytest.raises(
        ModelstageError, match=r"^content_mismatch: .* staged header is not the one in the store"
    ):
        load(dataclasses.replace(staged, manifest=edited))


def test_damage_in_a_tensor_that_is_skipped_under_a_crc_is_found(publish, files, relay):
    staged = publish(files, "crc32c")
    relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE))
    with pytest.raises(ModelstageError, match=rf"^content_mismatch: .*{SHARD}"):
        load(staged, lambda name: ".4." in name)


@pytest.mark.parametrize("at", [None, 4 * MIB, 5 * MIB + KIB], ids=["sound", "before", "after"])
def test_a_piece_that_straddles_two_signed_ranges_is_held_to_both(at, publish, files, relay):
    """The second of a shard's pieces of 3 MiB lies in the first two of its ranges of 5 MiB."""
    staged = publish(files, "signed ranges")
    if at is None:
        tensors, status = load(staged, lambda name: ".5." in name)
        assert hash_tensors(tensors).items() < tensor_hashes(files).items()
        assert (len(tensors), counts(status)) == (1, ("signature", 3 * MIB, 0))
        return
    relay.inject(flip_in_transit(at), when=reads_byte(SHARD, at))
    with pytest.raises(ModelstageError, match=r"^content_mismatch: ") as caught:
        load(staged, lambda name: ".5." in name)
    start = at - at % (5 * MIB)
    assert caught.value.facts["byte_range"] == f"{start}-{start + 5 * MIB - 1}"


def test_a_rank_that_wants_only_a_late_signed_range_waits_for_no_piece_that_nobody_reads(publish):
    files = checkpoint(shards=1, tensors_per_shard=12, tensor_bytes=2 * MIB)
    staged = publish(files, "signed ranges")
    last = staged.reads()[0].tensors[-1].name
    tensors, status = load(staged, last.__eq__)
    assert hash_tensors(tensors) == {last: tensor_hashes(files)[last]}
    assert counts(status) == ("signature", 2 * MIB, 0)


@pytest.mark.parametrize("times", [1, None], ids=["once", "each time"])
@pytest.mark.parametrize("kind", ["crc32c", "composite", "signature"])
def test_a_piece_that_is_read_again_for_a_late_rank_must_equal_its_first_read(
    kind, times, publish, files, relay, setenv
):
    def join(label):
        return stream_model(staged, rank=Rank(label=label, local=2, sharing=2), timeout=4)

    staged, early = publish(files, kind), "model-00001-of-00002.safetensors"
    setenv({WINDOW: 6 * MIB})
    first = join("0")
    hash_tensors(itertools.islice(first, 6))  # By now the first shard has passed its check, and is gone.
    rule = relay.inject(flip_in_transit(MIB), when=reads_byte(early, MIB), times=times)
    with contextlib.closing(first):
        if times:
            assert hash_tensors(join("1")) == tensor_hashes(files)
        else:
            with pytest.raises(ModelstageError, match=rf"^content_mismatch: .*{early}"):
                next(join("1"))
    assert rule.hits == (times or 2)
