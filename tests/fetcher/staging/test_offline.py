"""Staging from the node cache while the store is unreachable."""

import dataclasses
import hashlib
import shutil

import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage.pieces.outage import keep_copy
from modelstage.status.records import FETCHER, read_records
from testbed import faults
from testbed.checkpoints import checkpoint, shard, small_files
from testbed.evidence import digest, sealed, upload_with_crc
from testbed.process import free_port, http, modelstage, start_modelstage, wait_for_http
from testbed.relay import Relay
from testbed.signatures import key_pair
from tests.fetcher.caching import copy_files, fill_cache, flip, opened, piece_files
from tests.fetcher.outcomes import logged, on_disk, staged_form
from tests.support import accounts


@pytest.fixture
def cache(tmp_path, relay, setenv):
    options = {"NODE_CACHE": tmp_path / "cache", "NODE_CACHE_SIZE": "1Gi"}
    setenv(relay.env | {f"MODELSTAGE_{name}": value for name, value in options.items()})
    return tmp_path / "cache"


@pytest.fixture
def first_pod(cache, tmp_path):
    return lambda uri, **options: fill_cache(cache, stage(uri, tmp_path / "first", **options))


@pytest.fixture
def second_pod(dest):
    """Its short timeout spares the seconds that it takes to tell an outage."""
    return lambda uri, **options: stage(uri, dest, timeout=0.1, **options)


@pytest.fixture
def waits(second_pod, dest, caplog):
    """Checks that staging ends as it would without a cache, and returns why."""

    def waits(uri, **options):
        with pytest.raises(ModelstageError) as caught:
            second_pod(uri, **options)
        assert caught.value.reason.transient
        assert not (dest / "modelstage.json").exists()
        return logged(caplog, "waiting_for_store")[-1]["why"]

    return waits


def test_a_pinned_sidecar_turns_ready_without_the_store(uri, files, relay, cache, first_pod, dest):
    first, address = first_pod(uri), f"127.0.0.1:{free_port()}"
    relay.down()
    flags = ["--sidecar", "--listen", address, "--node-cache", cache, "--expect-revision", first.revision[:8]]
    with start_modelstage("fetch", uri, dest, *flags, "--timeout", 600, env=relay.env) as process:
        wait_for_http(f"http://{address}/readyz", process=process)
        assert "\nmodelstage_started_in_outage 1" in http(f"http://{address}/metrics")[1]
        assert "connection refused" in process.wait_for_event("store_outage")["cause"]
    assert on_disk(dest) == staged_form(files)
    assert StagedModel.open(dest).manifest == first.manifest


def test_an_init_container_keeps_what_its_pod_had_staged(uri, relay, cache, first_pod, tmp_path):
    first = first_pod(uri)
    relay.inject(faults.error(503, "ServiceUnavailable"))
    flags = ["--node-cache", cache, "--state-dir", tmp_path / "state", "--timeout", 1]
    result = modelstage("fetch", uri, first.path, *flags, env=relay.env)
    assert (result.code, len(result.named("store_outage"))) == (0, 1), result
    assert read_records(tmp_path / "state")[FETCHER].outage


def test_an_outage_that_begins_during_staging_is_one_too(uri, files, relay, first_pod, second_pod):
    revision = first_pod(uri).revision
    relay.inject(faults.error(503, "ServiceUnavailable"), when=faults.reads("tokenizer.json"))
    assert on_disk(second_pod(uri, expect_revision=revision).path) == staged_form(files)


def test_each_pin_gets_its_own_revision(bucket, relay, first_pod, second_pod, waits):
    old, new = sealed(checkpoint()), sealed(checkpoint(seed=1) | small_files(changed=True))
    uri = bucket.upload(old)
    first_pod(uri)
    revision = first_pod(bucket.upload(new)).revision
    relay.down()
    assert "does not have this revision" in waits(uri, expect_revision="0" * 8)
    assert "does not have this revision" in waits(uri, expect_digest="sha256:" + "0" * 64)
    assert on_disk(second_pod(uri, expect_digest=digest(old)).path) == staged_form(old)
    assert on_disk(second_pod(uri, expect_revision=revision).path) == staged_form(new)


def test_a_damaged_directory_is_repaired_with_its_own_revision(bucket, files, relay, cache, first_pod, dest):
    uri = bucket.upload(files)
    fill_cache(cache, stage(uri, dest))
    first_pod(bucket.upload(checkpoint(seed=1) | small_files(changed=True)))
    (dest / "config.json").unlink()
    relay.down()
    assert on_disk(stage(uri, dest, timeout=0.1).path) == staged_form(files)


def test_an_unpinned_model_and_an_incomplete_cache_wait_for_the_store(uri, relay, cache, first_pod, waits):
    first = first_pod(uri)
    relay.down()
    assert "not pinned" in waits(uri)
    assert "does not have" in waits(uri, expect_revision=first.revision, exclude="*.txt")
    piece_files(cache, first)[-1].unlink()
    assert "lacks 4096 bytes" in waits(uri, expect_revision=first.revision)
    with pytest.raises(ModelstageError, match=r"^store_"):
        stage(uri, first.path, timeout=0.1)


def test_a_pipeline_stage_needs_only_its_own_layers(
    bucket, relay, cache, first_pod, second_pod, waits, setenv
):
    uri = bucket.upload(checkpoint(shards=2) | small_files(num_hidden_layers=8))
    first = first_pod(uri)
    piece_files(cache, first)[0].unlink()
    relay.down()
    setenv({"MODELSTAGE_PIPELINE_STAGE": "0/2"})
    assert "lacks" in waits(uri, expect_revision=first.revision)
    setenv({"MODELSTAGE_PIPELINE_STAGE": "1/2"})
    assert second_pod(uri, expect_revision=first.revision).revision == first.revision


@pytest.mark.slow
def test_a_start_that_has_to_wait_goes_on_when_the_store_is_back(uri, files, relay, cache, dest):
    relay.down()
    with start_modelstage("fetch", uri, dest, "--node-cache", cache, env=relay.env) as process:
        process.wait_for_event("waiting_for_store")
        relay.up()
        result = process.wait()
    assert (result.code, result.named("store_outage"), on_disk(dest)) == (0, [], staged_form(files))


def test_refused_credentials_are_no_outage(minio, uri, first_pod, refused, setenv):
    user = accounts.create_user(minio)
    setenv(user.env)
    revision = first_pod(uri).revision
    accounts.revoke(minio, user)
    refused("credentials_rejected", uri, expect_revision=revision)


def test_a_store_that_answers_overrules_the_cache(uri, bucket, first_pod, refused):
    revision = first_pod(uri).revision
    bucket.upload(checkpoint(seed=1))
    refused("revision_mismatch", uri, expect_revision=revision)


def test_another_stores_copy_is_not_taken(uri, bucket, first_pod, waits):
    revision = first_pod(uri).revision
    assert "does not have" in waits(uri, expect_revision=revision, endpoint_url=Relay(bucket.store).endpoint)


@pytest.mark.parametrize("file", ["0", "manifest"])
def test_a_damaged_small_file_is_not_staged_and_is_kept_anew(
    file, uri, files, relay, cache, first_pod, second_pod, waits
):
    revision = first_pod(uri).revision
    flip(copy_files(cache, file)[0], 5)
    relay.down()
    assert "checksum" in waits(uri, expect_revision=revision)
    flip(copy_files(cache, "1")[0])
    relay.up()
    first_pod(uri)
    relay.down()
    assert on_disk(second_pod(uri, expect_revision=revision).path) == staged_form(files)


def test_large_empty_and_nested_small_files_come_back(bucket, relay, first_pod, second_pod):
    files = checkpoint() | {"__init__.py": b"", "extra/head.safetensors": shard("a", tensor_bytes=17 << 20)}
    uri = bucket.upload(files)
    revision = first_pod(uri, include="extra/*").revision
    relay.down()
    assert on_disk(second_pod(uri, include="extra/*", expect_revision=revision).path) == staged_form(files)


def replace_copy(cache, staged, config=None, **changes):
    """What somebody who can write to the cache can do: a copy whose checksums and manifest agree."""
    manifest = dataclasses.replace(staged.manifest, **changes)
    if config:
        (staged.path / "config.json").write_bytes(config)
        file = dataclasses.replace(manifest.files["config.json"], sha256=hashlib.sha256(config).hexdigest())
        manifest = dataclasses.replace(manifest, files=manifest.files | {"config.json": file})
    shutil.rmtree(copy_files(cache)[0].parent)
    with opened(cache) as node_cache:
        assert keep_copy(node_cache, StagedModel(staged.path, manifest))


def test_under_a_demand_the_copy_must_prove_itself(
    bucket, files, relay, cache, first_pod, second_pod, waits, tmp_path, dest
):
    (key, public), (_, stranger) = key_pair(tmp_path, "ours"), key_pair(tmp_path, "theirs")
    uri = bucket.upload(sealed(files, key))
    first = first_pod(uri)
    relay.down()
    pin = {"expect_revision": first.revision}
    manifest = second_pod(uri, signed_by=public, **pin).manifest
    assert (manifest.format, len(manifest.demands), manifest.signer[:4]) == (3, 1, "key:")
    shutil.rmtree(dest)
    assert "--signed-by has" in waits(uri, signed_by=stranger, **pin)

    replace_copy(cache, first, files["config.json"].replace(b"float32", b"float16"))
    assert "config.json do not match" in waits(uri, signed_by=public, **pin)
    assert "config.json do not match" in waits(uri, expect_digest=digest(files))


def test_the_copy_has_no_say_in_how_the_store_is_reached(uri, relay, cache, first_pod, second_pod, waits):
    first = first_pod(uri)
    relay.down()
    connection = first.manifest.connection
    replace_copy(cache, first, connection=dataclasses.replace(connection, region="a/b"))
    assert "a region or an addressing" in waits(uri, expect_revision=first.revision)
    replace_copy(cache, first, connection=dataclasses.replace(connection, anonymous=True))
    assert second_pod(uri, expect_revision=first.revision).manifest.connection == connection


def test_required_checksums_that_only_the_store_has_make_it_wait(
    minio, bucket, files, relay, first_pod, waits
):
    uri = upload_with_crc(bucket, files, "crc32")
    revision = first_pod(uri, verify="require").revision
    relay.down()
    assert "only the store" in waits(uri, expect_revision=revision, verify="require")
