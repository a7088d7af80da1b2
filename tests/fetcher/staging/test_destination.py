"""What is already in the directory: damage is repaired, and what is not ours is left alone."""

import json
import os

import pytest

from modelstage import ModelstageError, StagedModel, stage
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, read_files, write_files
from tests.fetcher.outcomes import on_disk, staged_form

SHARD = "model-00001-of-00003.safetensors"


def into_folders(path):
    path.unlink()
    (path / "empty/too").mkdir(parents=True)


DAMAGE = {
    "flipped": lambda path: path.write_bytes(path.read_bytes().swapcase()),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "folders": into_folders,
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_named_and_only_they_are_read_again(uri, files, relay, dest, damage):
    first, damaged = stage(uri, dest), ["config.json", SHARD, INDEX]
    for path in damaged:
        DAMAGE[damage](dest / path)
    with pytest.raises(ModelstageError, match=f"^stage_damaged: {dest}/config.json"):
        StagedModel.open(dest)
    relay.requests.clear()

    assert stage(uri, dest) == first

    assert on_disk(dest) == staged_form(files)
    read = {r.path.rpartition("/")[2] for r in filter(faults.reads(), relay.requests) if r.sent > 1}
    assert sorted(read) == damaged


@pytest.mark.parametrize("record", ["modelstage.json", ".modelstage/owned.json"])
@pytest.mark.parametrize("content", [b"", b"[1", b'{"format": 1}'])
def test_a_damaged_record_is_repaired(uri, files, bucket, dest, record, content):
    stage(uri, dest)
    (dest / record).write_bytes(content)
    bucket.delete("model/generation_config.json")
    del files["generation_config.json"]
    assert stage(uri, dest) == StagedModel.open(dest)
    assert on_disk(dest) == staged_form(files)


def test_a_header_from_another_revision_is_never_used_for_reading(uri, bucket, dest):
    earlier = stage(uri, dest)
    stage(bucket.upload(checkpoint(tensor_bytes=2048)), dest)
    with pytest.raises(ModelstageError, match=r"^stage_damaged"):
        earlier.reads()


@pytest.mark.parametrize("journal", ["kept", "lost"])
def test_foreign_files_outlive_every_update(uri, bucket, files, dest, journal):
    foreign = {"notes.txt": b"mine", "sub/mine.txt": b"mine", "same.txt": b"same", "a.safetensors": b""}
    write_files(foreign, dest)
    stage(bucket.upload(checkpoint(shards=2) | {"sub/ours.txt": b"x", "same.txt": b"same"}, "other"), dest)
    if journal == "lost":
        (dest / ".modelstage/owned.json").unlink()
    stage(uri, dest)
    assert on_disk(dest) == staged_form(files) | foreign


@pytest.mark.parametrize("path", ["config.json", SHARD, "config.json/inside", "sub", "modelstage.json"])
def test_a_foreign_file_in_the_way_is_named_and_kept(uri, bucket, dest, path):
    bucket.put("model/sub/a.txt", b"x")
    write_files({path: b"mine"}, dest)
    with pytest.raises(ModelstageError, match=f"^destination_conflict: {dest / path.split('/')[0]} "):
        stage(uri, dest)
    assert read_files(dest) == {path: b"mine"}


@pytest.mark.parametrize(
    "path",
    [
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "hf_quant_config.json",
        "tokenizer.model",
        "consolidated.safetensors",
    ],
)
def test_a_foreign_file_that_would_change_the_answers_is_refused(uri, dest, path):
    write_files({path: b"mine"}, dest)
    with pytest.raises(ModelstageError, match=f"^destination_conflict: {dest / path} would be read"):
        stage(uri, dest)
    assert read_files(dest) == {path: b"mine"}


@pytest.mark.parametrize("link", ["sub", "config.json", "config.json/link"])
def test_a_foreign_link_is_neither_followed_nor_removed(uri, bucket, dest, tmp_path, refused, link):
    bucket.put("model/sub/a.txt", b"x")
    outside = write_files({"a.txt": b"mine"}, tmp_path / "outside")
    (dest / link).parent.mkdir(parents=True)
    (dest / link).symlink_to(outside)
    refused("destination_conflict", uri)
    assert (dest / link).is_symlink()
    assert read_files(outside) == {"a.txt": b"mine"}


def test_edited_records_cannot_make_an_update_delete_outside(uri, dest, tmp_path):
    stage(uri, dest)
    outside = write_files({"a.txt": b"mine"}, tmp_path / "outside")
    (dest / "link").symlink_to(outside)
    names = ["../outside/a.txt", str(outside / "a.txt"), "link/a.txt"]
    (dest / ".modelstage/owned.json").write_text(json.dumps(names))
    manifest = json.loads((dest / "modelstage.json").read_text())
    manifest["files"][names[0]] = manifest["files"]["config.json"]
    (dest / "modelstage.json").write_text(json.dumps(manifest))
    with pytest.raises(ModelstageError, match=r"^stage_damaged"):
        StagedModel.open(dest)
    stage(uri, dest)
    assert read_files(outside) == {"a.txt": b"mine"}
