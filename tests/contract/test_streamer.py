"""The habits of the Run:ai streamer that the reader works around or counts on."""

import json
import sys

import pytest

from testbed.checkpoints import checkpoint, shard_names
from testbed.process import run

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


BINDING = """
import ctypes, json, os, sys
from modelstage.streaming.streamer_process import _binding

binding = _binding()
streamer, (credentials, paths), seen = binding.runai_start(), json.loads(sys.argv[1]), {}
binding.runai_set_credentials(streamer, binding.S3Credentials(**credentials))
try:
    binding.runai_response(streamer, 1)
except TimeoutError:
    seen["an idle wait"] = "times out"
for name, path in paths.items():
    memory = ctypes.create_string_buffer(10)
    number = binding.runai_request(streamer, [path], [1], [5], [10], [ctypes.addressof(memory)])
    code, answered, *_ = binding.runai_response(streamer, 60_000)
    assert answered == number
    seen[name] = os.fsdecode(binding.runai_response_str(code)) if code else memory.raw.hex()
print(json.dumps(seen | {"torch": "torch" in sys.modules}), flush=True)
os._exit(0)
"""


def test_its_binding_needs_no_torch_takes_credentials_and_fails_each_request_alone(shards, relay):
    env = relay.env | {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    credentials = {
        "access_key_id": env["AWS_ACCESS_KEY_ID"],
        "secret_access_key": env["AWS_SECRET_ACCESS_KEY"],
        "endpoint": relay.endpoint,
    }
    given = json.dumps([credentials, {"absent": shards[0] + ".absent", "there": shards[0]}])
    result = run(
        [sys.executable, "-c", BINDING, given], env=env | {"AWS_ACCESS_KEY_ID": "another"}, timeout=150
    )
    files = checkpoint()
    assert result.code == 0, result
    assert json.loads(result.stdout) == {
        "an idle wait": "times out",
        "absent": "File access error",
        "there": files[shard_names(files)[0]][5:15].hex(),
        "torch": False,
    }
    assert not any("another" in request.headers["Authorization"] for request in relay.requests)


def test_its_table_of_types_holds_four_bit_floats_in_pairs():
    from runai_model_streamer.safetensors_streamer.safetensors_pytorch import safetensors_to_torch_dtype

    sizes = {name: safetensors_to_torch_dtype[name].itemsize for name in ("BF16", "F8_E4M3", "F4", "I64")}
    assert sizes == {"BF16": 2, "F8_E4M3": 1, "F4": 1, "I64": 8}
