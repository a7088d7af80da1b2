"""Neither `seal` nor `push` vouches for files that contradict their evidence, or loses that evidence."""

import asyncio
import os

import pytest

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.publishing.contents import find_contents, request_for
from modelstage.publishing.seal import seal_model
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source
from testbed import faults
from testbed.checkpoints import checkpoint, read_files, write_files
from testbed.evidence import sealed
from testbed.process import modelstage
from testbed.signatures import key_pair, reference_sign, reference_verify
from tests.fetcher.publishing.models import (
    ADAPTER,
    FIRST,
    LARGE,
    LIST,
    SIGNATURE,
    digest_for,
    flipped,
    in_bucket,
    is_part,
    is_write,
    large_model,
    printed_digest,
    small_model,
    written,
)

slow = pytest.mark.slow
DAMAGED = {FIRST: flipped(small_model()[FIRST])}


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path)


def changed(files, change):
    return {path: data for path, data in (files | change).items() if data is not None}


def assert_not_sealed(source, reason, *flags):
    before = read_files(source)
    result = modelstage("seal", source, *flags)
    assert (result.reason, read_files(source)) == (reason, before), result
    assert "--replace" in result.named("failed")[0]["message"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        pytest.param(DAMAGED, "content_mismatch", id="damaged"),
        pytest.param({"LICENSE": None}, "digest_list_stale", id="gone"),
        pytest.param({"chat_template.jinja": b"{{ x }}"}, "digest_list_stale", id="added", marks=slow),
        pytest.param({"LICENSE": b"MIT"}, "digest_list_stale", id="resized", marks=slow),
    ],
)
def test_seal_keeps_a_list_that_the_files_contradict(change, reason, folder):
    assert_not_sealed(folder(changed(sealed(small_model()), change)), reason)


@slow
def test_seal_keeps_a_list_that_has_more_files_unless_they_are_excluded(folder):
    source = folder(sealed(small_model() | {"logo.png": b"picture"}))
    assert_not_sealed(source, "digest_list_stale")
    assert printed_digest(modelstage("seal", source, "--exclude", "*.png")) == digest_for(small_model())


def test_seal_breaks_a_signature_only_with_replace_or_its_key(folder, keys):
    files, fewer = sealed(small_model(), keys[0]), ["--exclude", "LICENSE"]
    assert_not_sealed(source := folder(files), "signature_invalid", *fewer)
    assert modelstage("seal", source, *fewer, "--sign-key", keys[0]).code == 0
    reference_verify(source, keys[1])
    assert modelstage("seal", folder(files), *fewer, "--replace").named("signature_outdated")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        pytest.param(DAMAGED, "content_mismatch", id="damaged"),
        pytest.param({"LICENSE": None}, "digest_list_stale", id="gone", marks=slow),
        pytest.param({"modeling.py": b"pass"}, "file_unsigned", id="added", marks=slow),
    ],
)
def test_the_signature_stands_in_for_a_lost_list(change, reason, bucket, push, folder, keys):
    source = folder(changed(sealed(small_model(), keys[0]), change | {LIST: None}))
    assert_not_sealed(source, reason, "--sign-key", keys[0])
    assert push(source, "--sign-key", keys[0]).reason == reason
    assert not in_bucket(bucket).keys() & {FIRST, LIST, "config.json"}


def test_a_lost_list_is_written_again_as_it_was_signed(bucket, push, folder, keys):
    files = sealed(small_model(), keys[0])
    source = folder(changed(files, {LIST: None}))
    assert (push(source).code, modelstage("seal", source).code) == (0, 0)
    assert in_bucket(bucket) == read_files(source) == files


@pytest.mark.parametrize("shard_size", [1000, pytest.param(None, marks=slow)])
def test_bytes_that_a_third_partys_signature_contradicts_are_not_vouched_for(shard_size, push, folder, keys):
    source = folder(changed(small_model(), {"empty.txt": None}))
    reference_sign(source, keys[0], shard_size=shard_size)
    write_files(DAMAGED, source)
    assert_not_sealed(source, "content_mismatch")
    assert push(source, "--sign-key", keys[0]).reason == "content_mismatch"
    assert push(source, "--exclude", SIGNATURE).code == 0


@pytest.mark.parametrize("by", ["seal", pytest.param("reference", marks=slow)])
def test_push_does_not_drop_a_signature_unasked(by, bucket, relay, push, folder, keys, dest, setenv):
    source, fewer = folder(sealed(small_model(), keys[0])), ["--exclude", "generation_config.json"]
    if by == "reference":
        reference_sign(source := folder(small_model()), keys[0])
    assert (push(source, *fewer).reason, written(relay)) == ("signature_invalid", [])
    assert push(source, *fewer, "--sign-key", keys[0]).code == 0
    setenv(bucket.store.env)
    stage(bucket.uri("model"), dest, signed_by=keys[1])


@slow
@pytest.mark.parametrize("kind", ["another tool's", "copied by a quantizer", "before a file was added"])
def test_a_signature_that_contradicts_nothing_is_kept(kind, bucket, push, folder, keys):
    signed = checkpoint(shards=3) if "quantizer" in kind else changed(small_model(), {"LICENSE": None})
    signature = b"other" if "tool" in kind else reference_sign(folder(signed), keys[0])
    source = folder(small_model() | {SIGNATURE: signature})
    assert [modelstage("seal", source).code, push(source).code, push(source).code] == [0, 0, 0]
    assert in_bucket(bucket) == read_files(source)


@pytest.mark.parametrize("where", ["folder", pytest.param("bucket", marks=slow)])
def test_a_part_of_a_sealed_model_is_not_sealed_but_a_model_that_it_skips_is(where, bucket, folder):
    part, other = ({f"{name}/{path}": data for path, data in ADAPTER.items()} for name in ("part", "other"))
    files = sealed(small_model() | part) | other
    outer = folder(files) if where == "folder" else bucket.upload(files)
    reasons = [
        modelstage("seal", f"{outer}/{name}", env=bucket.store.env).reason for name in ("part", "other")
    ]
    after = read_files(outer) if where == "folder" else in_bucket(bucket)
    assert (reasons, after.keys() - files.keys()) == (["destination_conflict", None], {f"other/{LIST}"})


def rewrite_in_place(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)
        file.seek(-1, os.SEEK_END)
        file.write(flipped(last))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("path", "when"),
    [(LARGE, is_write), ("smallest.txt", is_part)],
    ids=["before its turn", "after its turn"],
)
def test_a_file_rewritten_with_its_time_kept_ends_the_push(path, when, bucket, relay, push, folder):
    source = folder(changed(large_model(), {"empty.txt": None, "smallest.txt": b"x"}))
    relay.inject(faults.call(lambda: rewrite_in_place(source / path)), when=when, times=1)
    assert push(source).reason == "source_changed"
    assert not in_bucket(bucket).keys() & {LIST, "config.json"}
    assert path != LARGE or LARGE not in in_bucket(bucket)


def test_a_shard_that_is_being_rewritten_with_its_time_kept_is_not_sealed(folder):
    source = folder(small_model())
    request = request_for(parse_source(str(source)), Options())

    async def seal():
        async with request.open_store(Progress()) as store:
            contents = await find_contents(store, request)
            rewrite_in_place(source / FIRST)
            await seal_model(store, contents, None, replace=False)

    with pytest.raises(ModelstageError, match=r"^source_changed"):
        asyncio.run(seal())
    assert not (source / LIST).exists()
