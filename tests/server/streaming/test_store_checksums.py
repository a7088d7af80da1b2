"""A store's SHA-256 is evidence wherever its CRC is, and a checksum that is itself wrong is named."""

import base64
import hashlib
import json

import pytest

from modelstage import ModelstageError, stage
from modelstage.system.sizes import MIB
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, shard_name, tensor_hashes
from testbed.evidence import flip_in_transit, reads_byte, upload_with_crc
from testbed.process import modelstage
from tests.server.streaming.load import stream_model

# Each shard is one piece, so it is checked, and can be read again, before any of it is handed over.
FILES = checkpoint(shards=2, tensors_per_shard=1, tensor_bytes=2 * MIB) | {
    "big.tiktoken": b"dG9r 1\n" * 200_000
}
SHARD, BYTE = shard_name(2, 2), MIB + 5000
AGREED = "Two reads gave the same bytes"


@pytest.fixture
def uri(minio, bucket, relay, setenv):
    setenv(relay.env)
    for path, data in FILES.items():
        digest = base64.b64encode(hashlib.sha256(data).digest()).decode()
        minio.client.put_object(Bucket=bucket.name, Key=f"model/{path}", Body=data, ChecksumSHA256=digest)
    return bucket.uri("model")


def test_a_sha256_meets_the_demand_for_verification_and_mends_a_load(minio, uri, relay, tmp_path):
    staged = stage(uri, tmp_path / "model", verify="require")
    assert staged.manifest.files["big.tiktoken"].verified_by == "sha256"
    rule = relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE), times=1)
    assert (hash_tensors(stream_model(staged)), rule.hits) == (tensor_hashes(FILES), 1)
    report = json.loads(modelstage("check", uri, "--json", env=relay.env).stdout)
    assert report["evidence"]["weights"] == {"sha256": 4 * MIB}


@pytest.mark.parametrize("command", ["prefetch", "push"])
def test_a_sha256_stops_damage_from_being_kept(minio, uri, bucket, relay, tmp_path, command):
    relay.inject(flip_in_transit(BYTE), when=reads_byte(SHARD, BYTE))
    target = (
        ["--node-cache", tmp_path, "--node-cache-size", "1Gi"]
        if command == "prefetch"
        else [bucket.uri("copy")]
    )
    result = modelstage(command, uri, *target, env=relay.env)
    assert (result.reason, "sha256" in result.named("failed")[0]["message"]) == ("content_mismatch", True)
    assert command == "push" or AGREED in result.stderr


@pytest.mark.parametrize("path", ["big.tiktoken", SHARD])
def test_a_crc_that_two_reads_agree_against_is_suspected_itself(minio, bucket, relay, setenv, tmp_path, path):
    setenv(relay.env)
    uri = upload_with_crc(bucket, FILES, "crc32")
    relay.inject(faults.response_headers({"x-amz-checksum-crc32": "AAAAAA=="}), when=lambda r: path in r.path)
    with pytest.raises(ModelstageError, match=rf"^content_mismatch.*{AGREED}.*checksum is wrong"):
        list(stream_model(stage(uri, tmp_path / "model")))


@pytest.mark.parametrize("path", ["big.tiktoken", SHARD])
def test_reads_that_differ_do_not_put_the_checksum_in_doubt(minio, uri, relay, tmp_path, path):
    bits = iter(range(8))
    relay.inject(lambda exchange: flip_in_transit(BYTE, next(bits))(exchange), when=reads_byte(path, BYTE))
    with pytest.raises(ModelstageError, match=r"^content_mismatch.*the store's checksum") as caught:
        list(stream_model(stage(uri, tmp_path / "model")))
    assert AGREED not in caught.value.message
