"""`modelstage fetch` as an init container: the installed command against real stores."""

import hashlib
import json
import signal

import pytest

from modelstage import StagedModel, stage
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, header_of, shard, shard_names
from testbed.process import modelstage, start_modelstage, wait_until
from tests.fetcher.outcomes import assert_streams, on_disk, staged_form


def test_small_files_are_staged_whole_and_shards_as_headers(store, bucket, relay, dest):
    files = checkpoint(tensor_bytes=1 << 18) | {"2_Dense/model.safetensors": shard(["linear.weight"])}
    uri = bucket.upload(files, "org/llama")

    result = modelstage("fetch", uri, dest, env=relay.env)

    assert result.code == 0, result
    assert on_disk(dest) == staged_form(files)
    manifest = json.loads((dest / "modelstage.json").read_text())
    assert json.loads(result.stdout) == {"source": uri, "dest": str(dest), "revision": manifest["revision"]}
    assert (manifest["format"], manifest["source"], manifest["name"]) == (3, uri, "llama")
    connection = {"endpoint": relay.endpoint, "region": "us-east-1", "addressing": "path"}
    assert manifest["connection"] == connection | {"anonymous": False, "ca": ""}
    assert {path: (entry["size"], entry["sha256"]) for path, entry in manifest["files"].items()} == {
        path: (len(data), hashlib.sha256(data).hexdigest()) for path, data in staged_form(files).items()
    }
    assert {path: (s["key"], s["size"], s["etag"]) for path, s in manifest["shards"].items()} == {
        path: (f"org/llama/{path}", len(files[path]), hashlib.md5(files[path]).hexdigest())
        for path in shard_names(files)
    }
    headers = sum(len(header_of(files[path])) for path in shard_names(files))  # Each is read twice.
    assert relay.bytes_sent(faults.reads("-of-")) <= 3 * 65536 + headers
    assert len(result.events) == len(result.stderr.splitlines())


def test_a_model_on_seaweedfs_is_staged_and_streamed(seaweedfs, uri, files, relay, dest):
    staged = stage(uri, dest)
    assert on_disk(dest) == staged_form(files)
    assert_streams(staged, files, relay)


def test_a_rerun_downloads_and_writes_nothing(store, uri, files, relay, dest):
    first = stage(uri, dest)
    written = {path: path.stat().st_mtime_ns for path in dest.rglob("*")}
    relay.requests.clear()

    assert stage(uri, dest) == first

    assert {path: path.stat().st_mtime_ns for path in dest.rglob("*")} == written
    reads = sorted((r.path.rpartition("/")[2], r.sent) for r in filter(faults.reads(), relay.requests))
    assert reads == [(path, 1) for path in shard_names(files)]  # Only to see that they are still readable.


def test_an_update_reads_only_what_changed_and_drops_what_is_gone(store, uri, files, bucket, relay, dest):
    first = stage(uri, dest)
    files["tokenizer_config.json"] = b'{"eos_token": "<unk>"}'
    bucket.put("model/tokenizer_config.json", files["tokenizer_config.json"])
    del files["generation_config.json"]
    bucket.delete("model/generation_config.json")
    relay.requests.clear()

    assert stage(uri, dest).revision != first.revision

    assert on_disk(dest) == staged_form(files)
    read = [r.path for r in filter(faults.reads(".json"), relay.requests)]
    assert read == [f"/{bucket.name}/model/tokenizer_config.json"]


def test_files_are_read_concurrently(uri, relay, dest):
    def meet():
        wait_until(lambda: rule.hits == 2, 8)
        met.append(True)

    met = []
    rule = relay.inject(faults.call(meet), when=faults.reads("/tokenizer"), times=2)
    stage(uri, dest)
    assert met == [True, True]
    assert sum(map(faults.reads("/tokenizer"), relay.requests)) == 2


def test_a_header_longer_than_the_first_read_is_staged_whole(bucket, uri, files, dest):
    path = shard_names(files)[0]
    names = [name for name, home in json.loads(files[INDEX])["weight_map"].items() if home == path]
    files[path] = shard(names + [f"extra.{number}" for number in range(2000)], tensor_bytes=4)
    bucket.put(f"model/{path}", files[path])
    stage(uri, dest)
    assert (dest / path).read_bytes() == header_of(files[path])
    assert (dest / path).stat().st_size > 65536


def test_several_pairs_are_staged_and_only_the_first_is_pinned(uri, files, bucket, relay, tmp_path):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}
    pairs = [uri, tmp_path / "base", bucket.upload(adapter, "lora"), tmp_path / "lora"]
    revision = stage(uri, tmp_path / "probe").revision

    result = modelstage("fetch", *pairs, "--expect-revision", revision[:12], env=relay.env)

    assert result.code == 0, result
    assert [json.loads(line)["dest"] for line in result.stdout.splitlines()] == list(map(str, pairs[1::2]))
    assert on_disk(tmp_path / "base") == staged_form(files)
    assert on_disk(tmp_path / "lora") == adapter
    assert StagedModel.open(tmp_path / "lora").manifest.kind == "adapter"


def test_another_revision_than_expected_is_refused(uri, refused, tmp_path):
    revision = stage(uri, tmp_path / "probe").revision
    message = refused("revision_mismatch", uri, expect_revision="0" * 12)
    assert revision in message
    assert "0" * 12 in message


SECOND = "model-00002-of-00003.safetensors"
KEY = f"model/{SECOND}"


def assert_fails(code, slug, fact, uri, dest, env):
    note = dest.parent / "termination-log"
    result = modelstage("fetch", uri, dest, "--termination-log", note, env=env)
    assert (result.code, result.reason, result.stdout) == (code, slug, ""), result
    (failure,) = result.named("failed")
    assert fact in failure["message"]
    assert env["AWS_ENDPOINT_URL"] in failure["message"]
    assert note.read_text() == f"{slug}: {failure['message']}\n"
    assert "Traceback" not in result.stderr
    assert on_disk(dest) == {}
    assert not (dest / "modelstage.json").exists()


@pytest.mark.parametrize(
    ("slug", "fact", "spoil"),
    [
        ("shard_missing", SECOND, lambda bucket: bucket.delete(KEY)),
        ("shard_corrupt", f"{SECOND} is not a sound", lambda bucket: bucket.put(KEY, bucket.get(KEY)[:-1])),
        ("index_stale", SECOND, lambda bucket: bucket.put(KEY, shard(["older.weight"]))),
        ("model_not_found", "There is no model in", lambda bucket: bucket.clear()),
    ],
)
def test_a_broken_model_exits_4_with_one_message(store, uri, bucket, relay, dest, slug, fact, spoil):
    spoil(bucket)
    assert_fails(4, slug, fact, uri, dest, relay.env)


def test_wrong_credentials_exit_3_after_one_request(minio, uri, relay, dest):
    env = relay.env | {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    assert_fails(3, "credentials_rejected", "403 SignatureDoesNotMatch", uri, dest, env)
    assert len(relay.requests) == 1


def test_an_unreachable_store_exits_5(store, uri, relay, dest):
    relay.down()
    assert_fails(
        5, "store_unreachable", "connection refused", uri, dest, relay.env | {"MODELSTAGE_TIMEOUT": "1"}
    )


def test_a_failed_update_leaves_the_staged_revision_whole(uri, bucket, relay, dest):
    first = stage(uri, dest)
    bucket.put("model/config.json", b"{")
    assert modelstage("fetch", uri, dest, env=relay.env).reason == "json_invalid"
    assert StagedModel.open(dest) == first


def test_sigterm_is_no_success_for_an_init_container(uri, relay, dest):
    rule = relay.inject(faults.stall(), when=faults.reads("config.json"))
    with start_modelstage("fetch", uri, dest, env=relay.env) as fetcher:
        wait_until(lambda: rule.hits, process=fetcher)
        assert fetcher.stop().code == 128 + signal.SIGTERM
    assert not (dest / "modelstage.json").exists()
