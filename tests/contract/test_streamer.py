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


def test_its_binding_takes_requests_at_any_time_and_fails_each_alone(shards):
    import ctypes

    from runai_model_streamer import FileStreamer
    from runai_model_streamer.libstreamer.libstreamer import runai_request, runai_response
    from runai_model_streamer.s3_utils.s3_utils import S3Credentials

    files = checkpoint()
    data = files[shard_names(files)[0]]
    with FileStreamer() as streamer:
        streamer.handle_object_store(shards[0], streamer.streamer, S3Credentials())
        with pytest.raises(TimeoutError):
            runai_response(streamer.streamer, 1)
        for path, is_there in ((shards[0] + ".absent", False), (shards[0], True)):
            memory = ctypes.create_string_buffer(30)
            at = ctypes.addressof(memory)
            number = runai_request(streamer.streamer, [path], [2], [5, 100], [10, 20], [at, at + 10])
            answers = [runai_response(streamer.streamer, 30_000) for _ in range(2)]
            assert [(not code, of, bool(last)) for code, of, _, _, last in answers] == [
                (is_there, number, False),
                (is_there, number, True),
            ]
        assert memory.raw == data[5:15] + data[100:120]
