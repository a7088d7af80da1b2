"""Staging holds small files, headers, the list and the signature to the evidence, and reads them again."""

import hashlib
import json

import pytest

from modelstage import stage
from modelstage.model import limits
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, header_of, read_files, shard, shard_name, small_files
from testbed.evidence import digest, flip_in_transit, flipped, reads_byte, sealed, upload_with_crc
from testbed.process import modelstage
from testbed.relay import Relay
from testbed.signatures import key_pair

SHARD = shard_name(2, 3)
# The last bit of a letter in each: the file still parses.
PLACES = [("config.json", 30), (INDEX, 10), (SHARD, 30), (SHARD, 0), (DIGEST_LIST, 300), (SIGNATURE, 900)]


@pytest.fixture(autouse=True)
def _through_the_relay(relay, setenv):
    setenv(relay.env)


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path)


def staged_form(files):
    return {path: header_of(data) if path.startswith("model-") else data for path, data in files.items()}


@pytest.mark.parametrize(("path", "byte"), PLACES)
def test_a_flip_in_transit_is_read_again_under_a_signature(path, byte, bucket, relay, files, keys, dest):
    files = sealed(files, keys[0])
    rule = relay.inject(flip_in_transit(byte), when=reads_byte(f"/{path}", byte), times=1)
    stage(bucket.upload(files), dest, signed_by=keys[1])
    assert rule.hits == 1
    assert read_files(dest).items() >= staged_form(files).items()


@pytest.mark.parametrize(("path", "byte"), PLACES[:4])
@pytest.mark.parametrize("name", ["minio", "seaweedfs"])
def test_a_flip_in_transit_is_read_again_with_no_set_up(name, path, byte, request, files, dest, setenv):
    store = request.getfixturevalue(name)
    with Relay(store) as relay:
        setenv(relay.env)
        rule = relay.inject(flip_in_transit(byte), when=reads_byte(f"/{path}", byte), times=1)
        stage(store.bucket().upload(files), dest)
    assert rule.hits == 1
    assert read_files(dest).items() >= staged_form(files).items()


@pytest.mark.parametrize(("path", "byte"), PLACES)
def test_a_flip_in_the_bucket_is_refused_and_names_the_file(path, byte, bucket, files, keys, refused):
    files = sealed(files, keys[0])
    uri = bucket.upload(files | {path: flipped(files[path], byte)})
    assert path in refused(
        "signature_invalid" if path == SIGNATURE else "content_mismatch", uri, signed_by=keys[1]
    )


def test_a_flip_in_an_unsigned_list_is_blamed_on_the_list(bucket, files, refused):
    files = sealed(files)
    at = files[DIGEST_LIST].index(b"part_digests") + 20
    other = b"0" if files[DIGEST_LIST][at : at + 1] != b"0" else b"1"
    uri = bucket.upload(files | {DIGEST_LIST: files[DIGEST_LIST][:at] + other + files[DIGEST_LIST][at + 1 :]})
    assert "do not give the digest that it states" in refused("digest_list_invalid", uri)


def test_a_small_file_that_always_comes_damaged_is_refused(minio, bucket, relay, files, refused):
    uri = upload_with_crc(bucket, files, "crc32c")
    relay.inject(flip_in_transit(30), when=faults.reads("/config.json"))
    last = len(files["config.json"]) - 1
    message = refused("content_mismatch", uri)
    assert f"Bytes 0-{last} of {uri}/config.json" in message
    assert "(crc32c)" in message


def test_etags_that_only_look_like_md5_refuse_nothing(bucket, relay, files, dest):
    uri = bucket.upload(files)
    for path, data in files.items():
        real, other = (hashlib.md5(each).hexdigest() for each in (data, data + b"salt"))
        relay.inject(
            faults.response_headers({"ETag": f'"{other}"'}), when=lambda r, p=path: r.path.endswith(f"/{p}")
        )
        files[path] = data, real.encode(), other.encode()

    def relabel(body):
        for _, real, other in files.values():
            body = body.replace(real, other)
        return body

    relay.inject(faults.response_body(relabel), when=faults.is_listing)
    relay.inject(faults.ignore_header(bucket.store, "If-Match"))
    manifest = stage(uri, dest).manifest
    assert manifest.files["config.json"].etag == files["config.json"][2].decode()
    assert not any(file.verified_by for file in manifest.files.values())


def test_the_etag_of_an_object_under_a_kms_key_is_not_held_against_it(bucket, relay, files, dest):
    def is_it(request):
        return request.path.endswith("/tokenizer_config.json")

    relay.inject(flip_in_transit(8), when=lambda request: is_it(request) and request.method == "GET")
    relay.inject(faults.response_headers({"x-amz-server-side-encryption": "aws:kms"}), when=is_it)
    found = stage(bucket.upload(files), dest).manifest.files
    assert (found["config.json"].verified_by, bool(found["tokenizer_config.json"].verified_by)) == (
        "md5",
        False,
    )


@pytest.mark.parametrize("fault", [faults.answer(403), faults.answer(500), faults.reset()])
def test_a_store_that_fails_every_head_still_gives_its_checksums(fault, minio, bucket, relay, files, dest):
    uri = upload_with_crc(bucket, files, "crc32")
    relay.inject(fault, when=lambda request: request.method == "HEAD")
    assert stage(uri, dest, verify="require").manifest.shards.keys() == {shard_name(n, 3) for n in (1, 2, 3)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"chat_template.jinja": b"new"}, "chat_template.jinja is not in it"),
        ({"generation_config.json": b"{}"}, "generation_config.json has 2 bytes"),
        ({"generation_config.json": None}, "it lists generation_config.json, which is missing"),
        ({SHARD: checkpoint(tensor_bytes=2048)[SHARD]}, f"{SHARD} has"),
    ],
)
def test_a_list_that_no_longer_matches_the_folder_is_named(change, words, bucket, files, dest, refused):
    uri = bucket.upload({path: data for path, data in (sealed(files) | change).items() if data})
    assert words in refused("digest_list_stale", uri)
    assert stage(uri, dest, verify="off").digest is None


def test_what_the_model_skips_may_come_and_go(bucket, files, dest):
    more = {"README.md": b"# Card", "onnx/model.onnx": b"x", "old.safetensors": files[SHARD]}
    uri = bucket.upload(sealed(files) | more)
    assert stage(uri, dest).digest == digest(files)
    del files["generation_config.json"]
    assert stage(uri, dest, exclude="generation_config.json").digest == digest(files)


def test_sealing_breaks_no_pin(bucket, files, keys, dest):
    pin = stage(uri := bucket.upload(files), dest).revision
    bucket.upload(sealed(files, keys[0]))
    assert stage(uri, dest).revision != pin
    assert stage(uri, dest).manifest.satisfies(pin)
    assert stage(uri, dest, expect_revision=pin).revision == pin


def test_the_manifest_tells_a_headers_hash_from_the_weights(bucket, files, dest):
    stage(bucket.upload(sealed(files)), dest)
    manifest = json.loads((dest / "modelstage.json").read_text())
    assert (manifest["format"], manifest["digest"]) == (3, digest(files))
    assert manifest["files"][SHARD]["header_only"] is True
    assert manifest["shards"][SHARD]["sha256"] == hashlib.sha256(files[SHARD]).hexdigest()
    assert "header_only" not in manifest["files"]["config.json"]


def test_side_files_and_adapters_are_verified_whole(bucket, files, refused):
    side = sealed(files | {"mtp.safetensors": shard(["mtp.weight"])})
    adapter = sealed({"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])})
    for model, path in ((side, "mtp.safetensors"), (adapter, "adapter_model.safetensors")):
        uri = bucket.upload(model | {path: flipped(model[path], -1)}, path)
        assert f"of {uri}/{path}" in refused("content_mismatch", uri)


def test_a_second_run_downloads_nothing_and_mends_a_poisoned_copy(bucket, relay, files, dest):
    uri = bucket.upload(files := sealed(files))
    for path, byte in (("tokenizer_config.json", 8), (SHARD, 30)):
        relay.inject(flip_in_transit(byte), when=faults.reads(f"/{path}"), times=1)
    stage(uri, dest, verify="off")
    assert not read_files(dest).items() >= staged_form(files).items()
    stage(uri, dest)
    assert read_files(dest).items() >= staged_form(files).items()
    relay.requests.clear()
    stage(uri, dest)
    assert {request.sent for request in relay.requests if faults.reads()(request)} == {1}


def test_a_list_past_its_limit_is_refused_unread(bucket, relay, files, refused):
    uri = bucket.upload(files | {DIGEST_LIST: bytes(limits.MAX_DIGEST_LIST_BYTES + 1)})
    assert DIGEST_LIST in refused("limit_exceeded", uri)
    assert not relay.bytes_sent(faults.reads(DIGEST_LIST))


def test_check_prints_the_digest_and_the_evidence(minio, bucket, relay, files, keys):
    def check(uri, *flags):
        result = modelstage("check", uri, *flags, env=relay.env)
        return result.stdout if "--json" not in flags else json.loads(result.stdout)

    small = sum(len(files[path]) for path in (*small_files(), INDEX))
    report = check(upload_with_crc(bucket, files, "crc64nvme"), "--json")
    assert (report["ok"], report["model"]["digest"]) == (True, None)
    assert (report["evidence"]["weights"], report["evidence"]["files"]) == (
        {"crc64nvme": 12288},
        {"md5": small},
    )
    uri = bucket.upload(sealed(files, keys[0]))
    text = check(uri, "--signed-by", keys[1], "--expect-digest", digest(files))
    for line in (
        f"Digest          {digest(files)}\n",
        "Signer          key:sha256:",
        "weights: digest_list (",
    ):
        assert line in text
    bucket.put("model/config.json", flipped(files["config.json"], 30))
    report = check(uri, "--json")
    assert (report["error"]["reason"], report["error"]["path"]) == ("content_mismatch", "config.json")
