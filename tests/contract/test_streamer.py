"""The habits of the Run:ai streamer that the loader works around. If one goes, so can its workaround."""

import pytest

from testbed.checkpoints import checkpoint, shard_names

pytestmark = [pytest.mark.contract, pytest.mark.engine]


def stream(uris):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(uris)
        return [name for name, _ in streamer.get_tensors()]


@pytest.fixture
def shards(bucket, relay, setenv):
    setenv(relay.env | {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"})
    files = checkpoint()
    uri = bucket.upload(files)
    return [f"{uri}/{name}" for name in shard_names(files)]


def test_its_reads_are_not_tied_to_a_version(shards, relay):
    assert stream(shards)
    assert relay.requests
    assert not [request for request in relay.requests if request.headers.get("If-Match")]


def test_its_error_names_neither_the_object_nor_the_cause(shards):
    with pytest.raises(Exception, match="File access error") as raised:
        stream([shards[0] + ".absent"])
    assert "absent" not in str(raised.value)
