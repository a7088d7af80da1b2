"""What counts as evidence and as a version, where a store or a folder offers less than it seems to."""

import hashlib
import json
import re
import time

import pytest

from modelstage import ModelstageError, stage
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage_vllm import engine_args, stream_weights
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, read_files, shard_name, tensor_hashes, write_files
from testbed.evidence import digest, flip_in_transit, sealed, upload_with_crc
from testbed.process import modelstage
from testbed.relay import Relay
from testbed.signatures import key_pair, reference_sign
from tests.fetcher.caching import fill_cache
from tests.fetcher.outcomes import logged

FILES, SHARD = checkpoint(), shard_name(2, 3)
OTHER = checkpoint(seed=1) | {"generation_config.json": FILES["generation_config.json"].replace(b"1", b"2")}


def md5(data):
    return hashlib.md5(data).hexdigest()


GATEWAYS = {
    "zeros": lambda path, data: "0" * 32 + "-1",
    "the MD5 of one file": lambda path, data: md5(FILES["config.json"]),
    "from the name": lambda path, data: md5(path.encode()),
    "from the name, in capitals": lambda path, data: md5(path.encode()).upper(),
    "from the size": lambda path, data: f"{len(data):x}",
    "zeros for large files": lambda path, data: "0" * 32 if path.endswith(".safetensors") else md5(data),
}


@pytest.fixture(autouse=True)
def _through_the_relay(relay, setenv):
    setenv(relay.env | {"MODELSTAGE_NODE_CACHE_SIZE": "1Gi"})


@pytest.fixture
def cache(tmp_path):
    return {"node_cache": tmp_path / "cache"}


def make_up_etags(bucket, relay, etag_of):
    """Of the files below model/, as they are in FILES."""

    def in_a_listing(found):
        path = re.search(r"<Key>model/(.*?)</Key>", found[0])[1]
        return re.sub("<ETag>.*?</ETag>", f"<ETag>{etag_of(path, FILES[path])}</ETag>", found[0])

    def relabel(body):
        return re.sub("<Contents>.*?</Contents>", in_a_listing, body.decode(), flags=re.DOTALL).encode()

    relay.inject(faults.response_body(relabel), when=faults.is_listing)
    for path, data in FILES.items():
        header = faults.response_headers({"ETag": f'"{etag_of(path, data)}"'})
        relay.inject(header, when=lambda request, path=path: request.path.endswith(f"/{path}"))
    relay.inject(
        faults.ignore_header(bucket.store, "If-Match"),
        when=lambda r: "If-Match" in r.headers and not faults.from_streamer(r),
    )


def reason(function, *arguments, **options):
    with pytest.raises(ModelstageError) as caught:
        function(*arguments, **options)
    assert "seal" not in caught.value.remedy
    return caught.value.reason.slug


def load(source, **options):
    return hash_tensors(stream_weights(source, **options))


@pytest.mark.parametrize(
    "gateway", [pytest.param(name, marks=[pytest.mark.slow] * ("zeros" not in name)) for name in GATEWAYS]
)
def test_an_etag_that_ignores_the_content_is_no_version(gateway, bucket, relay, cache, tmp_path):
    uri = bucket.upload(FILES)
    make_up_etags(bucket, relay, GATEWAYS[gateway])
    old = stage(uri, tmp_path / "old")
    assert load(uri, expect_revision=old.revision, **cache) == tensor_hashes(FILES)
    relay.requests.clear()
    assert load(uri, **cache) == tensor_hashes(FILES)
    assert not any(map(faults.from_streamer, relay.requests))
    time.sleep(2.1)  # A read tells the time in whole seconds.
    bucket.upload(OTHER)
    assert reason(stage, uri, expect_revision=old.revision) == "revision_mismatch"
    assert reason(load, old.path, **cache) == "source_changed"
    assert load(uri, **cache) == tensor_hashes(OTHER)
    assert read_files(stage(uri, old.path).path)["generation_config.json"] == OTHER["generation_config.json"]


def test_a_pin_from_before_holds_where_etags_are_merely_unproved(bucket, relay, tmp_path):
    def salted(path, data):
        return md5(b"salt" + data)

    uri = bucket.upload(FILES)
    make_up_etags(bucket, relay, salted)
    versions = sorted([path, len(data), salted(path, data)] for path, data in FILES.items())
    released = hashlib.sha256(json.dumps(versions, separators=(",", ":")).encode()).hexdigest()
    assert stage(uri, tmp_path, expect_revision=released).revision == released


def test_one_etag_that_only_looks_like_an_md5_refuses_nothing(bucket, relay, tmp_path):
    uri = bucket.upload(FILES)
    make_up_etags(bucket, relay, lambda path, data: md5(path.encode() if path == "tokenizer.json" else data))
    found = stage(uri, tmp_path).manifest.files
    assert (found["config.json"].verified_by, bool(found["tokenizer.json"].verified_by)) == ("md5", False)


def test_such_a_file_is_read_until_two_reads_agree(bucket, relay, tmp_path):
    uri = bucket.upload(FILES)
    make_up_etags(bucket, relay, GATEWAYS["from the name"])
    relay.inject(flip_in_transit(30), when=faults.reads("/tokenizer.json"), times=1)
    assert read_files(stage(uri, tmp_path / "a").path)["tokenizer.json"] == FILES["tokenizer.json"]
    for byte in (30, 31, 32):
        relay.inject(flip_in_transit(byte), when=faults.reads("/tokenizer.json"), skip=byte - 30, times=1)
    assert reason(stage, uri, tmp_path / "b") == "content_mismatch"


@pytest.fixture
def theirs(tmp_path):
    """Signed by a publisher whom nobody has said to trust."""
    reference_sign(write_files(FILES, tmp_path / "signed"), key_pair(tmp_path)[0])
    return read_files(tmp_path / "signed")


def test_a_signature_is_evidence_although_nobody_is_trusted(theirs, bucket, caplog):
    assert load(bucket.upload(theirs | {"notes.txt": b"ours"}), verify="require") == tensor_hashes(FILES)
    (loaded,) = logged(caplog, "loaded")
    assert (loaded["signer"], loaded["unverified_bytes"]) == (None, 0)
    assert "signature" in loaded["check"]
    assert reason(load, bucket.upload(theirs | {SHARD: OTHER[SHARD]}, "mix")) == "content_mismatch"
    del theirs["generation_config.json"]
    assert reason(stage, bucket.upload(theirs, "part")) == "file_missing"


def test_a_signature_of_something_else_refuses_nothing(theirs, bucket):
    quantized = checkpoint(shards=1, index=False)
    for number, signature in enumerate([theirs[SIGNATURE], b"-----BEGIN PGP SIGNATURE-----"]):
        uri = bucket.upload(quantized | {SIGNATURE: signature}, str(number))
        assert load(uri) == tensor_hashes(quantized)


def test_a_lost_or_contradicted_list_is_named_and_nobody_is_told_to_seal(bucket, tmp_path):
    files = sealed(FILES, key_pair(tmp_path)[0])
    for number, (change, expected) in enumerate(
        [
            ({DIGEST_LIST: None, SHARD: OTHER[SHARD]}, "evidence_missing"),
            ({DIGEST_LIST: files[DIGEST_LIST][:100]}, "digest_list_invalid"),
            ({SHARD: OTHER[SHARD]}, "content_mismatch"),
            ({SHARD: checkpoint(tensor_bytes=2048)[SHARD]}, "digest_list_stale"),
        ]
    ):
        uri = bucket.upload({path: data for path, data in (files | change).items() if data}, str(number))
        assert reason(load, uri) == expected


def test_a_restart_does_not_go_on_without_a_list_that_has_gone(bucket, relay, tmp_path):
    stage(bucket.upload(sealed(FILES)), tmp_path / "model")
    bucket.delete(f"model/{DIGEST_LIST}")
    assert modelstage("serve", tmp_path / "model", env=relay.env).reason == "source_changed"


@pytest.mark.parametrize(
    ("field", "value"), [("endpoint", "theirs"), ("region", "x.example.com/"), ("ca", "?")]
)
def test_no_connection_is_taken_from_a_manifest_under_a_digest(field, value, bucket, relay, tmp_path):
    folder = stage(bucket.upload(sealed(FILES)), tmp_path / "model").path
    manifest = json.loads((folder / "modelstage.json").read_text())
    with Relay(bucket.store) as theirs:
        manifest["connection"][field] = theirs.env["AWS_ENDPOINT_URL"] if value == "theirs" else value
        (folder / "modelstage.json").write_text(json.dumps(manifest))
        if field == "ca":
            assert load(folder, expect_digest=digest(FILES)) == tensor_hashes(FILES)
            return
        expected = "bad_setting" if field == "endpoint" else "stage_damaged"
        for way in (engine_args, load):
            assert reason(way, folder, expect_digest=digest(FILES)) == expected
        flags = ["--expect-digest", digest(FILES), "--warm-cache", bucket.uri("warm")]
        assert modelstage("serve", folder, *flags, env=relay.env).reason == expected
        assert theirs.requests == []


@pytest.mark.parametrize("verify", ["auto", "off"])
@pytest.mark.parametrize("path", ["chat_template.jinja", "additional_chat_templates/tools.jinja"])
def test_a_template_that_is_added_after_staging_is_refused(path, verify, bucket, tmp_path):
    staged = stage(bucket.upload(FILES), tmp_path / "model")
    write_files({"notes.txt": b"mine"}, staged.path)
    assert engine_args(staged.path, verify=verify)["model"] == str(staged.path)
    write_files({path: b"{{ messages }}"}, staged.path)
    with pytest.raises(ModelstageError, match=f"^destination_conflict: {staged.path / path} would be read"):
        engine_args(staged.path, verify=verify)


def test_the_models_exclude_excuses_no_file_that_a_companion_has_lost(bucket):
    lost, uri = "generation_config.json", bucket.upload(sealed(FILES))
    draft = {path: data for path, data in sealed(OTHER).items() if path != lost}
    speculative = {"model": bucket.upload(draft, "draft")}
    with pytest.raises(ModelstageError, match=f"^digest_list_stale: .*it lists {lost}, which is missing"):
        engine_args(uri, verify="require", exclude=[lost], speculative_config=speculative)


def test_another_releases_directory_is_named(bucket, tmp_path, caplog):
    folder = stage(bucket.upload(FILES), tmp_path / "model").path
    engine_args(folder)
    assert not logged(caplog, "release_mismatch")
    manifest = json.loads((folder / "modelstage.json").read_text()) | {"format": 1}
    del manifest["release"]
    (folder / "modelstage.json").write_text(json.dumps(manifest))
    engine_args(folder)
    assert "0.2.0 or earlier" in logged(caplog, "release_mismatch")[0]["message"]


@pytest.mark.parametrize("trouble", ["429", "slow"])
def test_a_store_that_throttles_or_is_slow_is_not_down(trouble, bucket, relay, cache, tmp_path):
    fill_cache(cache["node_cache"], stage(uri := bucket.upload(FILES), tmp_path / "model", **cache))
    bucket.upload(OTHER)
    until = time.monotonic() + 4.5
    wait = faults.call(lambda: time.sleep(max(0, until - time.monotonic())))
    relay.inject(faults.error(429) if trouble == "429" else wait, when=lambda _: time.monotonic() < until)
    assert load(stage(uri, tmp_path / "model", **cache).path, **cache) == tensor_hashes(OTHER)


@pytest.mark.parametrize("filler", ["a load", "prefetch"])
def test_a_start_in_an_outage_keeps_the_stores_crcs(filler, minio, bucket, relay, cache, tmp_path, caplog):
    staged = stage(uri := upload_with_crc(bucket, FILES, "crc32c"), tmp_path / "model", **cache)
    if filler == "prefetch":
        flags = ["--node-cache", cache["node_cache"], "--node-cache-size", "1Gi"]
        assert modelstage("prefetch", uri, *flags, env=relay.env).code == 0
    else:
        load(staged.path, **cache)
    relay.down()
    caplog.clear()
    assert load(staged.path, **cache) == tensor_hashes(FILES)
    (loaded,) = logged(caplog, "loaded")
    assert (loaded["check"], loaded["unverified_bytes"]) == ("crc32c", 0)


def test_prefetch_refuses_what_a_load_would_for_uneven_parts(minio, bucket, relay, cache):
    files = checkpoint(shards=1, index=False, tensor_bytes=5 << 20)
    uri = upload_with_crc(bucket, files, "composite", parts=(6 << 20, 5 << 20))
    with pytest.raises(ModelstageError, match=r"^evidence_missing"):
        load(uri, verify="require")
    flags = ["--node-cache", cache["node_cache"], "--node-cache-size", "1Gi", "--verify", "require"]
    assert modelstage("prefetch", uri, *flags, env=relay.env).reason == "evidence_missing"


@pytest.mark.parametrize("filler", ["a load", "prefetch"])
def test_a_crc_of_uneven_parts_does_not_stop_a_start_in_an_outage(
    filler, minio, bucket, relay, cache, tmp_path
):
    files = checkpoint(shards=1, index=False, tensor_bytes=5 << 20)
    uri = upload_with_crc(bucket, files, "composite", parts=(6 << 20, 5 << 20))
    staged = stage(uri, tmp_path / "model", **cache)
    if filler == "prefetch":
        flags = ["--node-cache", cache["node_cache"], "--node-cache-size", "1Gi"]
        assert modelstage("prefetch", uri, *flags, env=relay.env).code == 0
    else:
        load(staged.path, **cache)
    relay.down()
    assert load(staged.path, timeout=10, **cache) == tensor_hashes(files)
