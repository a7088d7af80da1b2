"""Each `replica` is a pod: its own disk, at the same paths, and a store that all share."""

import asyncio
import gzip
import hashlib
import io
import json
import shutil
import tarfile
import threading
from pathlib import Path

import pytest

from modelstage import stage
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.system.tasks import gather_or_cancel
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.warm_cache.cache import WarmCache
from testbed import faults
from testbed.checkpoints import checkpoint, read_files, small_files, write_files
from testbed.process import wait_until
from tests.fetcher.outcomes import logged

CACHES = {"vllm/modelinfos/llama.json": b"{}", "inductor/ab/kernel.so": b"\x7fELF" * 1000}


class Replica:
    def __init__(self, staged, place, disk, flags=(), **options):
        self.progress = Progress()
        options = {"warm_cache": place, "cache_dir": disk, "warm_cache_read_only": False} | options
        options = Options.read(options)
        self.cache = WarmCache(staged, Flags(list(flags)), options, self.progress)
        asyncio.run(self.cache.restore())
        self.result = self.progress.snapshot().warm_cache
        root = self.cache.environment.get("VLLM_CACHE_ROOT")
        self.folder = root and Path(root).parent

    def serve(self, files=CACHES):
        if files:
            write_files(files, self.folder)
        asyncio.run(self.cache.publish())


@pytest.fixture
def staged(bucket, relay, setenv, tmp_path):
    setenv(relay.env)
    return stage(bucket.upload(checkpoint()), tmp_path / "model")


@pytest.fixture(params=["bucket", "volume"])
def place(request, bucket, tmp_path):
    return bucket.uri("warm") if request.param == "bucket" else str(tmp_path / "shared")


@pytest.fixture
def replica(staged, tmp_path):
    def start(place, *flags, model=staged, **options):
        shutil.rmtree(tmp_path / "disk", ignore_errors=True)
        return Replica(model, place, tmp_path / "disk", flags, **options)

    return start


def test_a_later_replica_gets_what_the_first_published(replica, place):
    first = replica(place, "--port", "1", "--api-key", "one")
    first.serve(CACHES | {"inductor/precompiled_headers/big.gch": b"x"})
    second = replica(place, "--port", "2", "--api-key", "two")
    assert (first.result, second.result) == ("miss", "hit")
    assert read_files(second.folder) == CACHES


def test_the_startup_plan_and_the_kernel_caches_travel_unless_the_user_says_no(replica, place, setenv):
    first = replica(place)
    names = ("VLLM_CACHE_ROOT", "TILELANG_CACHE_DIR", "CUTE_DSL_CACHE_DIR", "MINFER_FMHA_CACHE_DIR")
    for name in names:
        write_files({"made": name.encode()}, Path(first.cache.environment[name]))
    first.serve({})
    setenv({"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0"})
    variables = replica(place).cache.environment
    assert [Path(variables[name], "made").read_text() for name in names] == list(names)
    assert (variables["VLLM_ENABLE_STARTUP_PLAN"], variables["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"]) == (
        "1",
        "0",
    )


def test_it_is_off_across_nodes(staged, tmp_path, caplog):
    options = Options.read({"warm_cache": str(tmp_path / "shared"), "cache_dir": tmp_path / "disk"})
    cache = WarmCache(staged, Flags(["--nnodes", "2"]), options, Progress())
    asyncio.run(cache.restore())
    assert cache.environment == {}
    assert logged(caplog, "warm_cache_off")


def test_a_miss_says_what_differed(replica, place, bucket, setenv, tmp_path, caplog):
    replica(place, "-tp", "2").serve()
    changed = stage(bucket.upload(checkpoint() | small_files(hidden_size=8)), tmp_path / "model")
    setenv({"VLLM_USE_AOT_COMPILE": "0"})
    assert replica(place, "--tensor-parallel-size=4", model=changed).result == "miss"
    differs = [line.partition(":")[0] for line in logged(caplog, "warm_cache_miss")[-1]["differs"]]
    assert differs == ["--tensor-parallel-size", "VLLM_USE_AOT_COMPILE", "config.json"]


def test_new_weights_under_the_same_config_still_hit(replica, place, bucket, tmp_path):
    replica(place).serve()
    assert replica(place, model=stage(bucket.upload(checkpoint(seed=5)), tmp_path / "model")).result == "hit"


def test_no_flag_or_variable_is_published_in_the_clear(replica, setenv, tmp_path):
    setenv({"VLLM_API_KEY": "hunter2-key", "VLLM_ANYTHING": "hunter2-other"})
    replica(str(tmp_path / "shared"), "--some-future-token", "hunter2-flag").serve()
    (entry,) = (tmp_path / "shared").glob("*.json")
    assert "--some-future-token" in entry.read_text()
    assert "hunter2" not in entry.read_text()


def test_by_default_a_replica_publishes_nothing_and_says_how_to(replica, place, caplog):
    replica(place, warm_cache_read_only=None).serve()
    assert "--no-warm-cache-read-only" in logged(caplog, "warm_cache_miss")[0]["message"]
    assert replica(place).result == "miss"


def test_publishers_that_race_leave_one_whole_cache(staged, replica, place, tmp_path):
    racers = [Replica(staged, place, tmp_path / f"disk-{n}") for n in range(4)]
    contents = [{"vllm/a": bytes([n]) * 100_000, "vllm/b": bytes([n])} for n in range(4)]
    for racer, files in zip(racers, contents, strict=True):
        write_files(files, racer.folder)
    asyncio.run(gather_or_cancel(racer.cache.publish() for racer in racers))
    assert read_files(replica(place).folder) in contents


@pytest.mark.parametrize("damage", ["flipped", "deleted", "entry", "format"])
def test_a_broken_cache_is_not_used_and_is_replaced(damage, replica, tmp_path):
    shared = tmp_path / "shared"
    replica(str(shared)).serve()
    (archive,), (entry,) = shared.glob("*.tar.gz"), shared.glob("*.json")
    if damage == "flipped":
        archive.write_bytes(tar_of({"vllm/evil.py": b"pass"}))
    elif damage == "deleted":
        archive.unlink()
    else:
        entry.write_text(
            "{" if damage == "entry" else json.dumps(json.loads(entry.read_text()) | {"format": 2})
        )
    broken = replica(str(shared))
    assert (broken.result, read_files(broken.folder)) == ("broken", {})
    broken.serve()
    assert read_files(replica(str(shared)).folder) == CACHES


@pytest.mark.parametrize("fault", [faults.error(403, "AccessDenied"), faults.error(503), faults.stall()])
def test_a_store_that_fails_costs_only_the_cache(fault, replica, bucket, relay, caplog):
    relay.inject(fault)
    failed = replica(bucket.uri("warm"), timeout=1)
    failed.serve()
    assert failed.result == "broken"
    assert logged(caplog, "warm_cache_unpublished")


def test_a_cache_that_vllm_failed_with_is_dropped_and_replaced(replica, place):
    assert not replica(place).cache.discard()
    replica(place).serve({"vllm/bad": b"bad"})
    second = replica(place)
    assert second.cache.discard()
    second.serve()
    assert read_files(replica(place).folder) == CACHES


@pytest.mark.parametrize("restored_before", [False, True])
@pytest.mark.parametrize("left", [None, b"\x7fE"])
def test_only_a_whole_restore_is_a_hit(left, restored_before, staged, replica, tmp_path):
    place = str(tmp_path / "shared")
    (first := replica(place)).serve()
    folder = (replica(place) if restored_before else first).folder
    kernel = folder / "inductor/ab/kernel.so"
    kernel.unlink()
    if left:
        kernel.write_bytes(left)
    again = Replica(staged, place, tmp_path / "disk")
    assert (again.result, again.folder, read_files(folder)) == ("hit", folder, CACHES)


def test_a_restart_downloads_only_an_archive_that_it_has_not_restored(
    staged, replica, bucket, relay, tmp_path
):
    place = bucket.uri("warm")
    replica(place).serve()
    replica(place)
    relay.requests.clear()
    assert Replica(staged, place, tmp_path / "disk").result == "hit"
    assert not relay.bytes_sent(faults.reads(".tar.gz"))

    elsewhere = Replica(staged, place, tmp_path / "elsewhere")
    elsewhere.cache.discard()
    elsewhere.serve({"vllm/better": b"better"})
    assert read_files(Replica(staged, place, tmp_path / "disk").folder)["vllm/better"] == b"better"


def test_a_restore_deletes_nothing_of_a_server_that_is_running(staged, replica, place, tmp_path):
    replica(place).serve()
    running = replica(str(tmp_path / "empty"))
    write_files({"inductor/theirs": b"in use"}, running.folder)
    assert Replica(staged, place, tmp_path / "disk").result == "hit"
    assert read_files(running.folder) == CACHES | {"inductor/theirs": b"in use"}


def test_a_server_that_fails_leaves_the_folder_to_one_that_uses_it(staged, replica, place, tmp_path):
    replica(place).serve()
    running, failing = replica(place), Replica(staged, place, tmp_path / "disk")
    assert failing.cache.discard()
    assert read_files(running.folder) == CACHES
    own = Path(failing.cache.environment["VLLM_CACHE_ROOT"]).parent
    assert list(own.iterdir()) == []

    write_files({"vllm/for-another-path": b"x"}, own)
    asyncio.run(failing.cache.publish())
    assert read_files(Replica(staged, place, tmp_path / "elsewhere").folder) == CACHES

    assert running.cache.discard()  # It is the last to use the folder.
    assert read_files(running.folder) == {}
    assert Replica(staged, place, tmp_path / "disk").result == "hit"
    assert read_files(own) == {"vllm/for-another-path": b"x"}


def test_unpacking_stops_and_cleans_up_when_the_restore_is_called_off(staged, replica, tmp_path):
    shared, disk = tmp_path / "shared", tmp_path / "other"
    replica(str(shared)).serve()
    data = gzip.compress(tarfile.TarInfo("again").tobuf() * 1000) * 200  # It would take many seconds.
    (entry,), digest = shared.glob("*.json"), hashlib.sha256(data).hexdigest()
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"sha256": digest}))
    write_files({f"{digest}.tar.gz": data}, shared)
    options = Options.read({"warm_cache": str(shared), "cache_dir": disk})

    async def main():
        restoring = asyncio.create_task(WarmCache(staged, Flags([]), options, Progress()).restore())
        while not (restoring.done() or list(disk.glob("warm/.*/unpacked"))):
            await asyncio.sleep(0.01)
        assert restoring.cancel()

    before = set(threading.enumerate())
    asyncio.run(main())
    wait_until(lambda: set(threading.enumerate()) <= before, 5, what="the unpacking to stop")
    assert list(disk.glob("warm/.*")) == []


def test_a_cache_volume_that_hangs_costs_only_the_cache(tmp_path, monkeypatch, caplog):
    staged = stage(str(write_files(checkpoint(), tmp_path / "source")), tmp_path / "model")
    back = threading.Event()
    monkeypatch.setattr("modelstage_vllm.warm_cache.cache.refuse_inside", lambda *_: back.wait(10))
    cache = Replica(staged, str(tmp_path / "shared"), tmp_path, timeout=1).cache
    back.set()
    asyncio.run(cache.publish())
    assert logged(caplog, "warm_cache_broken")[0]["message"].startswith("store_stalled")
    assert not (tmp_path / "shared").exists()


def test_switches_in_a_config_file_count_as_format_1_has_them(replica, tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "enable_lora: true\nenforce-eager: false\nenable-sleep-mode: true"
    )
    replica(str(tmp_path / "shared"), "--config", str(config), "--enable-sleep-mode").serve()
    (entry,) = (tmp_path / "shared").glob("*.json")
    facts = json.loads(entry.read_text())["facts"]
    for flag, text in [
        ("--enable-lora", b'["True"]'),
        ("--enforce-eager", b'["False"]'),
        ("--enable-sleep-mode", b"[]"),
    ]:
        assert facts[flag] == hashlib.sha256(text).hexdigest()[:16]


def test_format_1_is_still_read(replica, tmp_path, caplog):
    """Written by hand from docs/cold-start.md, not by the code under test."""
    shared = tmp_path / "shared"
    replica(str(shared)).serve()
    (entry,) = shared.glob("*.json")
    facts, data = json.loads(entry.read_text())["facts"], tar_of({"vllm/kept": b"kept"})
    shutil.rmtree(shared)
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
    digest = hashlib.sha256(data).hexdigest()
    record = json.dumps({"format": 1, "facts": facts, "sha256": digest}).encode()
    write_files({f"{digest}.tar.gz": data, f"{key}.json": record}, shared)
    assert read_files(replica(str(shared)).folder) == {"vllm/kept": b"kept"}


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def test_a_later_publisher_leaves_the_first_ones_cache_alone(staged, replica, place, tmp_path):
    first, second = (Replica(staged, place, tmp_path / name) for name in ("one", "two"))
    first.serve()
    second.serve({"vllm/other": b"other"})
    assert read_files(replica(place).folder) == CACHES


def test_entries_that_cannot_be_read_do_not_spoil_a_miss(replica, tmp_path, caplog):
    write_files({"broken.json": b"{", "huge.json": b" " * (2 << 20)}, tmp_path / "shared")
    assert replica(str(tmp_path / "shared")).result == "miss"
    assert logged(caplog, "warm_cache_miss")[0]["differs"] == ["the cache is empty"]
