"""A file that a downloader or the store has spoilt is named with that cause, by `fetch` and by `check`."""

import gzip
import zlib

import pytest

from modelstage import stage
from testbed.checkpoints import INDEX, shard
from tests.fetcher.commands.test_check import report_of
from tests.fetcher.outcomes import logged, on_disk, staged_form

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def verdict(uri, refused):
    def verdict(slug):
        message, error = refused(slug, uri), report_of(uri).error
        assert (error.reason.slug, error.message) == (slug, message)
        return message

    return verdict


def put_encoded(bucket, path, data, encoding):
    bucket.store.client.put_object(
        Bucket=bucket.name, Key=f"model/{path}", Body=data, ContentEncoding=encoding
    )


@pytest.mark.parametrize(
    ("path", "suffix", "spoil"),
    [
        (SHARD, ".aria2", lambda data: data[:-999] + bytes(999)),
        (SHARD, ".st", lambda data: bytes(len(data))),
        (SHARD, ".part", lambda data: b""),
        (INDEX, ".aria2", lambda data: data[:50]),
        ("tokenizer.json", ".lftp-pget-status", lambda data: data),
    ],
)
def test_a_file_beside_its_downloaders_control_file_is_refused(bucket, files, verdict, path, suffix, spoil):
    bucket.upload({path: spoil(files[path]), path + suffix: b"x"})
    assert path + suffix in verdict("download_unfinished")


@pytest.mark.parametrize(
    "gone", [[SHARD], [SHARD, INDEX], ["config.json"], ["tokenizer.json"]], ids=" and ".join
)
def test_a_needed_file_that_is_still_under_its_temporary_name_is_refused(uri, bucket, files, verdict, gone):
    for path in gone:
        bucket.delete(f"model/{path}")
    bucket.upload({f"{gone[0]}.crdownload": files[gone[0]][:50]})
    assert f"download of {gone[0]} " in verdict("download_unfinished")


@pytest.mark.parametrize("trace", ["chat_template.jinja.1a2B3c4D", "added_tokens.json.tmp"])
def test_a_file_that_vllm_would_silently_do_without_is_missed_under_any_temporary_name(
    bucket, verdict, trace
):
    bucket.upload({trace: b"x"})
    assert trace in verdict("download_unfinished")


@pytest.mark.parametrize("trace", ["tokenizer.model.part", "old.safetensors.tmp", "results.json.partial"])
def test_a_download_that_the_model_can_do_without_is_a_warning(uri, bucket, dest, caplog, trace):
    bucket.upload({trace: b"x"})
    stage(uri, dest, ignore_index=True)
    assert [event["message"].split()[0] for event in logged(caplog, "model_warning")] == [trace]


def test_a_control_file_can_be_overruled(uri, bucket, files, dest):
    bucket.upload({f"{SHARD}.aria2": b"x"})
    assert on_disk(stage(uri, dest, exclude="*.aria2").path) == staged_form(files)


def test_an_allow_list_does_not_hide_a_control_file(uri, bucket, setenv, refused):
    bucket.upload({f"{SHARD}.aria2": b"x"})
    setenv({"STORAGE_ALLOW_PATTERNS": '["*.safetensors", "*.json"]'})
    refused("download_unfinished", uri)


def test_an_unfinished_download_of_what_is_not_needed_is_skipped(uri, bucket, files, dest):
    unneeded = {"pytorch_model.bin": b"x", "model.safetensors": files[SHARD]}
    bucket.upload(unneeded | {f"{path}.aria2": b"x" for path in unneeded} | {f"{SHARD}.part": b"x"})
    assert on_disk(stage(uri, dest).path) == staged_form(files)


@pytest.mark.parametrize(
    ("path", "slug", "encoding", "encode"),
    [
        ("config.json", "json_invalid", "gzip", gzip.compress),
        (INDEX, "json_invalid", "deflate", zlib.compress),
        ("chat_template.jinja", "text_unreadable", "gzip", gzip.compress),
        (SHARD, "shard_corrupt", "gzip", gzip.compress),
        ("2_Dense/model.safetensors", "shard_corrupt", "gzip", gzip.compress),
    ],
)
def test_the_stores_encoding_is_named(bucket, files, verdict, path, slug, encoding, encode):
    put_encoded(bucket, path, encode(files.get(path) or shard("a")), encoding)
    message = verdict(slug)
    assert f"{path} is stored with Content-Encoding: {encoding}" in message
    assert "UTF-16" not in message


def test_an_encoding_that_is_no_known_compression_does_not_hide_the_cause(bucket, verdict):
    put_encoded(bucket, "config.json", b"", "utf-8")
    message = verdict("json_invalid")
    assert "it is empty" in message
    assert "Content-Encoding: utf-8" in message


@pytest.mark.parametrize("path", ["tokenizer.model", "quantize_config.json", "mtp.safetensors"])
def test_a_compressed_file_that_is_not_refused_gets_a_warning(uri, bucket, dest, caplog, path):
    put_encoded(bucket, path, gzip.compress(shard("a")), "gzip")
    put_encoded(bucket, "corpus.txt.gz", gzip.compress(b"x"), "gzip")
    stage(uri, dest)
    warnings = [event["message"] for event in logged(caplog, "model_warning")]
    assert [text.split()[0] for text in warnings if "Content-Encoding: gzip" in text] == [path]
    assert report_of(uri).warnings == warnings
