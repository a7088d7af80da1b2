"""Full and read-only volumes, and other users, with real mounts and real UIDs."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from modelstage import stage
from testbed import faults
from testbed.checkpoints import checkpoint
from testbed.process import MODELSTAGE, modelstage, run
from tests.fetcher.confinement import as_user, needs_root, with_mounts
from tests.fetcher.outcomes import on_disk, staged_form


def on_tmpfs(options, uri, dest, env):
    """Fetches onto a small volume, then again after it has grown. Prints the exit code and what it left."""
    dest.mkdir()
    script = f"""
        mount -t tmpfs -o {options} none {dest}
        "$@" || echo "exit $?"
        echo left $(find {dest} -type f -name '*.json' ! -name owned.json)
        mount -o remount,size=64m,nr_inodes=1000 {dest}
        "$@" && cp -r {dest} {dest}-repaired
    """
    return with_mounts(script, "fetch", uri, dest, env=env)


@needs_root
@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ("size=256k", "Staging needs"),
        # The listed bytes fit, but each file takes a whole page.
        ("size=320k", "No space left"),
        ("size=64m,nr_inodes=6", "No space left"),
    ],
)
def test_a_full_volume_exits_6_and_the_next_run_repairs_it(uri, files, bucket, relay, dest, options, fact):
    files["big.txt"] = bytes(300 << 10)
    bucket.put("model/big.txt", files["big.txt"])
    result = on_tmpfs(options, uri, dest, relay.env)
    assert result.stdout.splitlines()[:2] == ["exit 6", "left"], result
    assert result.reason == "volume_full"
    assert fact in result.named("failed")[0]["message"]
    assert on_disk(Path(f"{dest}-repaired")) == staged_form(files)
    if fact == "Staging needs":
        assert sum(map(faults.reads("big.txt"), relay.requests)) == 1


@needs_root
def test_a_read_only_volume_is_enough_until_something_must_be_written(uri, files, bucket, relay, dest):
    stage(uri, dest)
    script = f'mount --bind -o ro {dest} {dest}; exec "$@"'
    assert with_mounts(script, "fetch", uri, dest, env=relay.env).code == 0
    bucket.put("model/config.json", b"{}")
    result = with_mounts(script, "fetch", uri, dest, env=relay.env)
    assert (result.code, result.reason) == (6, "volume_unwritable")
    assert "Read-only file system" in result.named("failed")[0]["message"]
    assert on_disk(dest) == staged_form(files)


def test_a_destination_that_is_a_file_is_named(uri, relay, dest, refused):
    dest.write_text("mine")
    assert str(dest) in refused("volume_unwritable", uri)
    assert (dest.read_text(), relay.requests) == ("mine", [])


@needs_root
def test_a_directory_of_another_user_is_named_with_the_uid(uri, relay, dest):
    dest.mkdir(mode=0o755)
    result = run([*as_user(54321), MODELSTAGE, "fetch", uri, dest], env=relay.env)
    assert (result.code, result.reason) == (6, "volume_unwritable"), result
    assert "as UID 54321: Permission denied" in result.named("failed")[0]["message"]


@pytest.fixture
def volume():
    """Unlike pytest's folders, this one can be entered by anybody."""
    path = Path(tempfile.mkdtemp())
    path.chmod(0o777)
    yield path
    shutil.rmtree(path)


@needs_root
def test_whatever_the_umask_any_uid_can_read_and_the_group_can_update(uri, files, bucket, relay, volume):
    dest, nested = volume / "a/b", {"1_Pooling/deep/config.json": b"{}"}
    bucket.upload(nested)
    assert modelstage("fetch", uri, dest, env=relay.env, umask=0o077).code == 0
    paths = [dest / path for path in ("modelstage.json", *files, *nested)]
    reader = run(["sha256sum", *paths], user=54321, group=54321, extra_groups=[], cwd="/")
    assert reader.code == 0, reader

    bucket.clear()
    bucket.upload(new := checkpoint(shards=2))
    writer = run([*as_user(54322, os.getgid()), MODELSTAGE, "fetch", uri, dest], env=relay.env)
    assert writer.code == 0, writer
    assert on_disk(dest) == staged_form(new)
