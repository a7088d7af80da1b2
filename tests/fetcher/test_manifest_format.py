"""What any release staged still opens. The `format-N` folders are frozen: never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from modelstage import ModelstageError, StagedModel, __version__, stage
from modelstage.policy import Policy
from modelstage.proof import prove
from testbed.checkpoints import read_files
from tests.fetcher.outcomes import on_disk, staged_form


@pytest.fixture
def old(dest):
    return shutil.copytree(Path(__file__).with_name("format-1"), dest)


def edit_manifest(folder, **members):
    path = folder / "modelstage.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | members))


def test_a_directory_of_format_1_opens_at_any_path(old):
    model = StagedModel.open(old)
    manifest = model.manifest
    assert (manifest.source, manifest.bucket, manifest.name) == ("s3://models/org/tiny", "models", "tiny")
    assert (manifest.connection.region, manifest.connection.addressing) == ("us-east-1", "path")
    assert manifest.selection.exclude == ("notes/*",)
    due = [(read.shard.key, t.name, t.offset, t.size) for read in model.reads() for t in read.tensors]
    first, second = (len((old / f"model-0000{n}-of-00002.safetensors").read_bytes()) for n in (1, 2))
    assert due == [
        ("org/tiny/model-00001-of-00002.safetensors", "a", first, 16),
        ("org/tiny/model-00002-of-00002.safetensors", "b", second, 16),
        ("org/tiny/model-00002-of-00002.safetensors", "c", second + 16, 16),
    ]


def test_a_directory_of_format_1_can_be_updated(old, uri, files):
    stage(uri, old)
    assert on_disk(old) == staged_form(files)


def test_a_later_release_may_add_fields(old):
    before = StagedModel.open(old)
    edit_manifest(old, added_later={"a": 1})
    assert StagedModel.open(old) == before


@pytest.mark.parametrize("version", [4, "1.1"])
def test_an_unknown_format_is_refused_by_name_and_left_alone(old, uri, version):
    edit_manifest(old, format=version, files="laid out differently")
    before = read_files(old)
    for use in (lambda: StagedModel.open(old), lambda: stage(uri, old)):
        with pytest.raises(ModelstageError, match=f"^manifest_unsupported: .* has format {version!r}"):
            use()
    assert read_files(old) == before


def test_a_directory_of_format_2_opens_and_names_its_folder(dest):
    model = StagedModel.open(shutil.copytree(Path(__file__).with_name("format-2"), dest))
    manifest = model.manifest
    assert (manifest.location.path, manifest.name, manifest.connection) == (
        Path("/mnt/models/tiny"),
        "tiny",
        None,
    )
    ((shard, tensors),) = [(read.shard, read.tensors) for read in model.reads()]
    assert (shard.key, [tensor.name for tensor in tensors]) == (
        "mnt/models/tiny/model.safetensors",
        ["a", "b"],
    )


def test_a_directory_of_format_2_keeps_its_demands(dest):
    model = StagedModel.open(shutil.copytree(Path(__file__).with_name("format-2-signed"), dest))
    proof = prove(model, Policy(verify=False))
    assert proof.staged.digest == "sha256:83864092d6e4fa3833d017ae7b52c762f32971e1fa1dd82bde092c3ec2ea2eca"
    assert proof.evidence.signer == model.manifest.signer
    (dest / "added.py").touch()
    with pytest.raises(ModelstageError, match=r"^file_unsigned: "):
        prove(model, Policy(verify=False))


def test_a_directory_of_format_3_names_its_release(dest, uri, tmp_path):
    sample = StagedModel.open(shutil.copytree(Path(__file__).with_name("format-3"), dest))
    assert (sample.manifest.release, sample.manifest.source) == ("0.3.0", "s3://models/tiny")
    assert prove(sample, Policy()).evidence.method == "digest_list"
    written = stage(uri, tmp_path / "new").manifest
    assert (written.format, written.release) == (3, __version__)


def test_a_manifest_for_a_bucket_that_lacks_its_connection_is_damaged(old):
    edit_manifest(old, connection=None)
    with pytest.raises(ModelstageError, match=r"^stage_damaged"):
        StagedModel.open(old)
