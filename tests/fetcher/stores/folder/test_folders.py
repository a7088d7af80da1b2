"""A model in a folder is judged as one in a bucket is, and what only a file system can do wrong is named."""

import fcntl
import json
import os
import shutil
import signal
import time

import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage.commands.check import STEPS
from testbed.checkpoints import checkpoint, read_files, small_files, write_files, write_hub_cache
from testbed.process import MODELSTAGE, free_port, modelstage, run, start_modelstage, wait_for_http
from tests.fetcher.confinement import needs_root, with_mounts
from tests.fetcher.outcomes import on_disk, staged_form
from tests.support.pod import memory_volume, scrape

SHARD = "model-00002-of-00003.safetensors"
# Root without the capabilities that let it read every file.
AS_MERE_OWNER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


@pytest.fixture
def source(files, tmp_path):
    return write_files(files, tmp_path / "org" / "tiny")


def change_times(folder):
    return {path: path.lstat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def test_fetch_stages_headers_only_and_writes_nothing_to_the_source(source, files, dest):
    before = change_times(source)
    result = modelstage("fetch", source, dest, env={"AWS_PROFILE": "none-such"})
    assert result.code == 0, result
    manifest = StagedModel.open(dest).manifest
    assert json.loads(result.stdout) == {
        "source": source.as_uri(),
        "dest": str(dest),
        "revision": manifest.revision,
    }
    assert (manifest.format, manifest.name, manifest.connection) == (3, "tiny", None)
    assert on_disk(dest) == staged_form(files)
    assert modelstage("fetch", source.as_uri(), dest).named("staged")[0]["written"] == 0
    assert change_times(source) == before


def test_check_reads_through_the_streamer_and_skips_only_the_network(source, dest):
    result = modelstage("check", source, "--json", timeout=120)
    report = json.loads(result.stdout)
    expected = dict.fromkeys(STEPS, "ok") | dict.fromkeys(
        ["dns", "connection", "tls", "credentials"], "skipped"
    )
    assert {step["step"]: step["result"] for step in report["steps"]} == expected
    assert (result.code, report["model"]["revision"]) == (0, stage(source, dest).revision)


def test_a_sidecar_shows_its_metrics_and_copies_no_weights(source, files, dest):
    port = free_port()
    with memory_volume() as state:
        flags = ["--sidecar", "--state-dir", state, "--listen", f"127.0.0.1:{port}", "--head-start", "1Gi"]
        with start_modelstage("fetch", source, dest, *flags) as sidecar:
            wait_for_http(f"http://127.0.0.1:{port}/readyz", process=sidecar)
            series = scrape(port)
            assert not sidecar.stop(signal.SIGTERM).named("head_start")
        assert series["staged"] == 1
        assert series["fetch_bytes_total"] >= sum(map(len, staged_form(files).values()))
        assert [path.name for path in state.iterdir()] == ["fetcher.progress.json"]


@pytest.mark.parametrize(
    ("damage", "slug"),
    [
        ({SHARD: None}, "shard_missing"),
        ({SHARD: checkpoint()[SHARD][:-1]}, "shard_corrupt"),
        ({SHARD: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"}, "placeholder_file"),
        ({"config.json": b"\xef\xbb\xbf{}"}, "json_invalid"),
        ({"config.json": None}, "file_missing"),
    ],
)
def test_a_broken_model_fails_as_it_does_in_a_bucket(damage, slug, files, bucket, setenv, tmp_path, dest):
    setenv(bucket.store.env)
    broken = {path: data for path, data in (files | damage).items() if data is not None}
    for src in (write_files(broken, tmp_path / "broken").as_uri(), bucket.upload(broken)):
        with pytest.raises(ModelstageError) as caught:
            stage(src, dest)
        assert (caught.value.reason.slug, caught.value.facts) == (
            slug,
            {"uri": src, "path": next(iter(damage))},
        )


@pytest.mark.parametrize("below", ["", "snapshots/new"])
def test_a_hub_cache_gives_the_snapshot_of_main_under_the_repositorys_name(below, tmp_path, dest):
    cache, files = tmp_path / "models--org--llama", checkpoint(seed=1) | {"1_Pooling/config.json": b"{}"}
    write_hub_cache(checkpoint(shards=2), cache, "old")
    write_hub_cache(files, cache, "new")
    assert stage(cache / below, dest).manifest.name == "org/llama"
    assert on_disk(dest) == staged_form(files)
    assert not any(path.is_symlink() for path in dest.rglob("*"))


def test_a_snapshot_without_its_blobs_is_named(files, tmp_path, refused):
    cache = write_hub_cache(files, tmp_path / "models--org--llama")
    shutil.rmtree(cache / "blobs")
    assert f"to {cache}/blobs/" in refused("link_broken", cache)


@pytest.mark.parametrize(
    "links",
    [
        {SHARD: SHARD},
        {"config.json": "b", "b": "config.json"},
        {"up": ".."},
        {"a/here": "."},
        {"a/x": "../b", "b/y": "../a"},
    ],
    ids=str,
)
def test_a_loop_of_links_is_named(links, source, refused):
    for name, target in links.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).unlink(missing_ok=True)
        (source / name).symlink_to(target)
    assert "is a loop of symbolic links" in refused("link_broken", source)


def test_the_folder_itself_may_be_a_link_but_not_a_loop(source, files, tmp_path, dest, refused):
    (tmp_path / "loop").symlink_to("loop")
    assert f"{tmp_path}/loop is a loop" in refused("link_broken", tmp_path / "loop")
    (source / "current").symlink_to(".")
    assert stage(source / "current", dest, exclude="current").manifest.name == "current"
    assert on_disk(dest) == staged_form(files)


def test_what_is_no_part_of_the_model_cannot_fail_it(source, files, dest):
    os.mkfifo(source / "pipe")
    (source / "README.md").symlink_to("nowhere")
    (source / "onnx").symlink_to(".")
    (source / "lost+found").mkdir(mode=0)
    write_files({"logo.png": b"x", ".snapshot/daily/config.json": b"{}"}, source)
    (source / "logo.png").chmod(0)
    assert run([*AS_MERE_OWNER, MODELSTAGE, "fetch", source, dest]).code == 0
    assert on_disk(dest) == staged_form(files)


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json", "sub", "."])
@pytest.mark.parametrize("mtime", [None, (0, 0)])
def test_what_cannot_be_read_is_named(name, mtime, source):
    path = write_files({"sub/config.json": b"{}"}, source) / name
    os.utime(path, mtime)
    path.chmod(0)
    result = run([*AS_MERE_OWNER, MODELSTAGE, "check", source, "--json"])
    path.chmod(0o700)
    error = json.loads(result.stdout)["error"]
    assert (result.code, error["reason"], error["store_code"]) == (3, "access_denied", "EACCES")
    assert error["uri"].removesuffix("/") == path.as_uri()


def test_a_missing_folder_a_file_and_a_parent_are_named_with_what_is_near(source, refused):
    hint = f"Did you mean {source.as_uri()}?"
    assert (
        refused("model_not_found", source.with_name("tiyn"))
        == f"{source.with_name('tiyn')} does not exist. {hint}"
    )
    assert (
        refused("model_not_found", source / SHARD)
        == f"{source.as_uri()}/{SHARD} is a file, not a folder. {hint}"
    )
    assert refused("model_not_found", source.parent).endswith(hint)


def test_a_name_that_is_not_utf8_is_named_unless_it_is_skipped(source, dest, refused):
    (source / "caf\udce9.png").write_bytes(b"x")
    (source / "caf\udce9.txt").write_bytes(b"x")
    assert "caf\\udce9.txt" in refused("key_unsafe", source)
    assert modelstage("fetch", source, dest, "--exclude", "*.txt").code == 0


def test_a_staged_directory_is_no_source(source, tmp_path, refused):
    assert "This is a staged directory" in refused("shard_corrupt", stage(source, tmp_path / "staged"))


@pytest.mark.parametrize("where", ["org/tiny", "org/tiny/new/staged", "alias/staged"])
def test_a_destination_within_the_source_is_refused(where, source, tmp_path):
    (tmp_path / "alias").symlink_to(source)
    before = change_times(tmp_path)
    with pytest.raises(ModelstageError, match=r"^destination_conflict"):
        stage(source, tmp_path / where)
    assert change_times(tmp_path) == before


def test_no_staged_file_lands_in_a_source_that_lies_within_the_destination(source, files):
    assert stage(source, source.parent).path == source.parent
    write_files({"tiny/notes.txt": b"x"}, source)
    with pytest.raises(ModelstageError, match=r"^destination_conflict"):
        stage(source, source.parent)
    assert read_files(source) == files | {"tiny/notes.txt": b"x"}


def test_a_destination_is_never_a_uri(source, tmp_path):
    with pytest.raises(ModelstageError, match=r"^bad_setting"):
        stage(source, (tmp_path / "staged").as_uri())


@needs_root
def test_a_read_only_mount_stages(source, dest):
    assert (
        with_mounts(f'mount --bind -o ro {source} {source}; exec "$@"', "fetch", source, dest, env={}).code
        == 0
    )


def test_a_copy_that_keeps_its_times_keeps_the_revision_and_a_write_ends_it(
    source, files, tmp_path, dest, refused
):
    revision = stage(source, tmp_path / "first").revision
    copy = shutil.copytree(source, tmp_path / "copy")
    assert stage(copy, tmp_path / "second", expect_revision=revision)
    time.sleep(0.02)
    write_files({SHARD: checkpoint(seed=1)[SHARD]}, copy)
    assert revision in refused("revision_mismatch", copy, expect_revision=revision)


@pytest.mark.parametrize(
    "change",
    [{SHARD: checkpoint(seed=1)[SHARD]}, {"config.json": small_files(model_type="gemma")["config.json"]}],
)
def test_images_that_give_every_file_the_same_time_are_still_told_apart(change, source, files, dest):
    def stage_image(content):
        for path in write_files(content, source).iterdir():
            os.utime(path, (0, 0))
        return stage(source, dest).revision

    assert {len(files[path]) for path in change} == set(map(len, change.values()))
    assert stage_image(files) == stage_image(files) != stage_image(files | change)
    assert on_disk(dest) == staged_form(files | change)


def test_a_file_that_is_busy_for_a_while_is_tried_again(source, files, dest):
    """A lease is how a file server holds a file for its client."""
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with (source / SHARD).open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            assert modelstage("fetch", source, dest, "--timeout", 1).reason == "store_unavailable"
            with start_modelstage("fetch", source, dest) as fetcher:
                fetcher.wait_for_event("retrying")
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                assert fetcher.wait().code == 0
    finally:
        signal.signal(signal.SIGIO, handler)
    assert on_disk(dest) == staged_form(files)


def test_a_path_that_is_too_long_is_named_at_once(tmp_path, refused):
    assert "File name too long" in refused("bad_source", tmp_path / ("x" * 300))
