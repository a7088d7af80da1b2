"""Under a digest or a signature, a server runs only a warm cache that a trusted key has signed."""

import dataclasses
import hashlib
import json
from pathlib import Path

import msgspec
import pytest

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage_vllm.warm_cache.entries import Entry
from modelstage_vllm.warm_cache.signatures import Signatures
from testbed.checkpoints import checkpoint, read_files, write_files
from testbed.evidence import digest
from testbed.signatures import key_pair
from tests.fetcher.outcomes import logged
from tests.server.warm_cache.test_cache import CACHES, Replica, tar_of

FROZEN = Path(__file__).parent / "frozen"
LEFTOVER = {"vllm/unproved.py": b"pass"}
DIGEST = digest(checkpoint())


@pytest.fixture
def staged(tmp_path):
    return stage(write_files(checkpoint(), tmp_path / "source"), tmp_path / "model")


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path)


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def server(staged, shared, tmp_path):
    """With the default settings, and a disk of that name."""

    def server(disk, *flags, model=staged, **options):
        return Replica(model, str(shared), tmp_path / disk, flags, **{"warm_cache_read_only": None} | options)

    return server


@pytest.fixture
def publish(server):
    def publish(*flags, files=CACHES, disk="publisher", **options):
        publisher = server(disk, *flags, warm_cache_read_only=False, **options)
        publisher.serve(files)
        publisher.cache._folder.leave()  # As when its process ends.
        return publisher

    return publish


def fetched_with(staged, **options):
    demands = Policy.of(Options.read(options)).demands
    return dataclasses.replace(staged, manifest=dataclasses.replace(staged.manifest, demands=demands))


def test_a_signed_cache_is_run_by_those_who_demand_its_key_or_nothing(server, publish, staged, keys):
    publish(sign_key=keys[0])
    for reader in (
        server("own", signed_by=keys[1]),
        server("with a digest", signed_by=keys[1], expect_digest=DIGEST),
        server("the fetcher's", model=fetched_with(staged, signed_by=keys[1])),
        server("crc", verify="require"),
        server("plain"),
    ):
        assert (reader.result, read_files(reader.folder)) == ("hit", CACHES)


@pytest.mark.parametrize(
    "fault", ["no entry", "unsigned", "another key", "another archive", "another entry", "garbled"]
)
def test_an_entry_that_is_not_proved_turns_the_cache_off(
    fault, server, publish, shared, keys, tmp_path, caplog
):
    if fault != "no entry":
        publish(
            sign_key={"unsigned": None, "another key": key_pair(tmp_path, "other")[0]}.get(fault, keys[0])
        )
        (path,) = shared.glob("*.json")
        entry = json.loads(path.read_text())
        if fault == "another archive":
            entry["sha256"] = hashlib.sha256(data := tar_of(LEFTOVER)).hexdigest()
            write_files({f"{entry['sha256']}.tar.gz": data}, shared)
        elif fault == "another entry":
            publish("--dtype", "half", sign_key=keys[0], files=LEFTOVER)
            (other,) = set(shared.glob("*.json")) - {path}
            entry = json.loads(other.read_text()) | {"facts": entry["facts"]}
        elif fault == "garbled":
            entry["signature"] = "{"
        path.write_text(json.dumps(entry))
    before = read_files(shared) if shared.exists() else {}
    reader = server("disk", signed_by=keys[1], warm_cache_read_only=False)
    assert (reader.result, reader.cache.environment) == ("miss", {})
    assert "--sign-key" in logged(caplog, "warm_cache_off")[0]["why"]
    assert read_files(tmp_path / "disk") == {}
    reader.serve({})
    assert (read_files(shared) if shared.exists() else {}) == before


@pytest.mark.parametrize("whose", ["server", "fetcher", "key only in the manifest"])
def test_a_digest_proves_no_cache(whose, server, publish, staged, keys, caplog):
    publish(sign_key=keys[0])
    options = {
        "server": {"expect_digest": DIGEST},
        "fetcher": {"model": fetched_with(staged, expect_digest=DIGEST)},
        "key only in the manifest": {
            "expect_digest": DIGEST,
            "model": fetched_with(staged, signed_by=keys[1]),
        },
    }[whose]
    assert server("disk", **options).cache.environment == {}
    assert "--signed-by" in logged(caplog, "warm_cache_off")[0]["why"]


def test_a_key_in_the_manifest_does_not_stand_in_for_the_servers_own(server, publish, staged, keys, tmp_path):
    other = key_pair(tmp_path, "other")
    publish(sign_key=other[0])
    reader = server("disk", signed_by=keys[1], model=fetched_with(staged, signed_by=other[1]))
    assert reader.cache.environment == {}


def test_nothing_that_another_start_left_on_the_disk_is_run(server, publish, keys):
    publish(sign_key=keys[0])
    # One file is new, and one has the size that the receipt of the restore expects.
    publish(disk="disk", files=LEFTOVER | {"vllm/modelinfos/llama.json": b"[]"})
    reader = server("disk", signed_by=keys[1])
    assert (reader.result, read_files(reader.folder)) == ("hit", CACHES)


def test_a_publisher_signs_only_what_it_has_compiled(server, publish, keys):
    publish(files=LEFTOVER)
    assert publish(sign_key=keys[0]).result == "miss"
    assert read_files(server("disk", signed_by=keys[1]).folder) == CACHES
    assert publish(sign_key=keys[0], files={}).result == "hit"


@pytest.mark.parametrize("proved_first", [False, True])
def test_a_proved_server_shares_its_folder_with_no_other(proved_first, server, publish, keys, caplog):
    publish(sign_key=keys[0])
    options = [{}, {"signed_by": keys[1]}]
    first, second = (server("disk", **each) for each in (options[::-1] if proved_first else options))
    assert (read_files(first.folder), second.cache.environment) == (CACHES, {})
    assert "--cache-dir" in logged(caplog, "warm_cache_off")[0]["why"]


def test_a_key_that_cannot_sign_fails_a_publisher_and_no_reader(server, publish, keys):
    with pytest.raises(ModelstageError, match=r"^signing_key_invalid"):
        publish(sign_key=keys[1])
    assert server("disk", sign_key=keys[1]).result == "miss"


def test_a_signed_entry_of_format_1_is_still_proved():
    entry = msgspec.json.decode((FROZEN / "signed-entry.json").read_bytes(), type=Entry)
    signatures = Signatures(Options(signed_by=(FROZEN / "signer.pub",)), ())
    assert signatures.proves(entry)
    assert not signatures.proves(dataclasses.replace(entry, sha256="0" * 64))
