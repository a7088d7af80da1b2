"""What `serve` makes of a path: a model, a fetcher's directory, or a mistake."""

import shutil

import pytest

from modelstage import StagedModel, stage
from testbed.checkpoints import checkpoint, shard_names, small_files, write_files
from testbed.engine import engine_environment
from testbed.process import MODELSTAGE, modelstage, start_modelstage
from tests.server.serve.launching import launched, refused


@pytest.fixture
def source(tmp_path):
    return write_files(checkpoint(), tmp_path / "models" / "tiny")


def test_a_complete_folder_is_served_at_once_with_its_companions_from_any_store(source, bucket, tmp_path):
    draft = write_files(checkpoint(seed=1), tmp_path / "draft")
    flags = [
        "--tokenizer",
        bucket.upload(small_files()),
        "--spec-model",
        draft.as_uri(),
        "--lora-modules",
        f"a={draft}",
    ]
    command = [MODELSTAGE, "serve", source, *flags, "--warm-cache", bucket.uri("warm")]
    with launched(command, bucket.store.env | engine_environment()) as (process, arguments, _):
        result = process.result()
    assert result.named("warm_cache_miss")
    assert not result.named("waiting_for_manifest")
    given = dict(zip(arguments[4:-1:2], arguments[5:-1:2], strict=True))
    staged = [
        StagedModel.open(path).manifest
        for path in (arguments[0], given["--spec-model"], given["--tokenizer"])
    ]
    assert [manifest.source for manifest in staged] == [source.as_uri(), draft.as_uri(), bucket.uri("model")]
    assert (arguments[2], given["--lora-modules"]) == ("--served-model-name=tiny", f"a={draft}")


def test_a_restart_names_a_folder_that_changed_or_is_not_mounted(source, tmp_path):
    old = stage(source, tmp_path / "staged")
    write_files(checkpoint(seed=1), source)
    assert refused(modelstage("serve", old.path)) == (4, "source_changed")
    shutil.rmtree(source)
    assert refused(modelstage("serve", old.path)) == (4, "model_not_found")


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("absent", "absent does not exist."),
        ("empty", "There is no model in"),
        ("models", "There is no model in"),
    ],
)
def test_it_says_at_once_what_it_waits_for(name, says, source, tmp_path):
    (tmp_path / "empty" / "lost+found").mkdir(parents=True)
    with start_modelstage("serve", tmp_path / name, env=engine_environment()) as server:
        event = server.wait_for_event("waiting_for_manifest")
        assert says in event["message"]
        assert event["message"].endswith("Waiting up to 120 s for a fetcher to stage a model there.")
        assert source.as_uri() in event["otherwise"]


def test_a_directory_that_a_fetcher_is_updating_is_not_taken_for_a_source(source, tmp_path):
    staged = stage(source, tmp_path / "staged")
    (staged.path / "modelstage.json").unlink()
    with start_modelstage("serve", staged.path, env=engine_environment()) as server:
        server.wait_for_event("waiting_for_manifest")
        stage(source, staged.path)
        assert server.wait_for_event("vllm_started")


@pytest.mark.parametrize("flag", ["--warm-cache", "--cache-dir", "--state-dir"])
def test_a_directory_of_ours_within_the_source_is_refused(flag, source):
    assert refused(modelstage("serve", source, flag, source / "ours")) == (2, "destination_conflict")


def test_a_mistake_is_named_without_a_wait(source, tmp_path):
    shard = source / shard_names(checkpoint())[0]
    pickled = write_files(small_files() | {"pytorch_model.bin": b"x"}, tmp_path / "pickled")
    (tmp_path / "loop").symlink_to("loop")
    for model, expected in {
        "meta-llama/Llama-3.1-8B": (2, "bad_source"),
        "hf://meta-llama/Llama-3.1-8B": (2, "bad_source"),
        (tmp_path / "absent").as_uri(): (4, "model_not_found"),
        shard: (4, "model_not_found"),
        pickled: (4, "safetensors_required"),
        tmp_path / "loop": (4, "link_broken"),
    }.items():
        result = modelstage("serve", model)
        assert (refused(result), result.named("waiting_for_manifest")) == (expected, []), model
