"""What lies beside a model is left out, and no part of a model goes with it."""

import shutil

import pytest

from modelstage import stage
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, inside, shard, small_files, to_json, write_files
from testbed.evidence import sealed
from tests.fetcher.model.planning import without
from tests.fetcher.outcomes import logged, on_disk, staged_form

MODEL = checkpoint()
SHARD = "model-00002-of-00003.safetensors"
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}
NO_TOKENIZER = without(checkpoint(shards=2, seed=1), "tokenizer.json", "tokenizer_config.json")
OTHER = checkpoint(shards=2) | small_files(model_type="qwen3", architectures=["Qwen3ForCausalLM"])
PART = {"config.json": b'{"model_type": "whisper"}', "model.safetensors": shard(["conv.weight"])}


@pytest.fixture
def staged_from(tmp_path, dest):
    def staged_from(files, **options):
        shutil.rmtree(tmp_path / "source", ignore_errors=True)
        return stage(write_files(files, tmp_path / "source"), dest, **options).manifest.files.keys()

    return staged_from


@pytest.mark.parametrize("folder", ["._____temp", ".tmp/a", "sub/.sync", "@eaDir", "_temporary/0"])
def test_half_a_shard_in_a_tools_folder_is_never_read(uri, bucket, relay, dest, folder):
    bucket.upload({f"{folder}/{SHARD}": MODEL[SHARD][:2000]})
    assert on_disk(stage(uri, dest).path) == staged_form(MODEL)
    assert not any(
        map(faults.reads(f"/{SHARD}"), [r for r in relay.requests if f"model/{SHARD}" not in r.path])
    )


def test_a_tools_folder_cannot_fail_a_model(moto, uri, bucket, relay, dest):
    bucket.upload({".odd/a//b": b"x"})
    assert on_disk(stage(uri, dest).path) == staged_form(MODEL)
    bucket.upload({".venv/" + "deep/" * 20 + "a": b"x"})
    assert on_disk(stage(uri, dest).path) == staged_form(MODEL)
    relay.inject(faults.error(403, "AccessDenied"), when=lambda request: ".venv" in request.target)
    assert on_disk(stage(uri, dest).path) == staged_form(MODEL)


@pytest.mark.parametrize(
    ("main", "folder", "copy"),
    [
        (MODEL, "last-checkpoint", MODEL),
        (MODEL, "teacher", NO_TOKENIZER),
        (MODEL, "old/2025/run 1", OTHER),
        (MODEL, "llama", MODEL | inside("2_Dense", PART)),
        (MODEL, "backup", without(MODEL, *small_files())),
        (MODEL, "bare", PART | {"config.json": MODEL["config.json"]}),
        (MODEL, "vision-run-2", MODEL),
        (MODEL, "pickled", small_files() | {"pytorch_model.bin": b"x"}),
        (MODEL, "best-checkpoint", ADAPTER | {"trainer_state.json": b"{}"}),
        (MODEL, "20240501_run", OTHER),
        (MODEL | {"axolotl.yaml": b"resume_from_checkpoint: last-checkpoint"}, "last-checkpoint", MODEL),
        (MODEL | small_files(_name_or_path="out/best") | {"train.py": b"save('best')"}, "best", MODEL),
        (ADAPTER, "last-checkpoint", ADAPTER),
        (ADAPTER, "merged", NO_TOKENIZER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_model_in_a_sub_folder_is_skipped_whatever_its_name(staged_from, caplog, main, folder, copy):
    assert staged_from(main | inside(folder, copy)) == main.keys()
    assert f"{folder}/" in [path for event in logged(caplog, "skipped") for path in event["paths"]]


def test_a_skipped_model_is_not_downloaded_and_needs_no_room(uri, bucket, relay, dest):
    bucket.upload(inside("last-checkpoint", checkpoint(tensor_bytes=1 << 16)))
    stage(uri, dest, max_staged_size="64Ki")
    assert not any(map(faults.reads("last-checkpoint/model"), relay.requests))


@pytest.mark.parametrize(
    "needed",
    [
        inside("2_Dense", PART),
        inside("never-seen-before", PART),
        inside("projector", {"model.safetensors": shard("a")}),
        inside("vision-lora", ADAPTER | small_files() | {"training_args.bin": b"x"}),
        inside("sql", ADAPTER | {"trainer_state.json": b"{}"}),
        *(
            inside(name, OTHER)
            for name in ("audio_tokenizer", "whisper-large-v3", "transformer", "vision_encoder", "dspark")
        ),
        inside("fast", OTHER | small_files(architectures=["LlamaForCausalLMEagle3"])),
        inside("llm", OTHER) | small_files(llm_config={"_name_or_path": "./llm"}),
        inside("é", OTHER) | small_files(text_model_id="é"),
        inside("teacher", OTHER) | {"modules.json": to_json([{"path": "teacher", "type": "Custom"}])},
        inside("lm", OTHER) | small_files(auto_map={"AutoModel": "m.M"}) | {"m.py": b"load(f'{root}/lm')"},
        inside("qwen", OTHER) | small_files(auto_map={"AutoModel": "m.M"}) | {"m.yaml": b"llm: qwen"},
        inside("llm", OTHER) | small_files(padding=" " * (17 << 20), folder="llm"),
    ],
    ids=lambda files: next(iter(files)).partition("/")[0],
)
def test_a_part_of_the_model_is_staged(staged_from, needed):
    training_state = {"vision-lora/training_args.bin", "sql/trainer_state.json"}
    assert staged_from(MODEL | needed) == (MODEL | needed).keys() - training_state


@pytest.mark.parametrize("folder", ["weights", ".weights"])
def test_shards_that_the_index_names_are_streamed_from_any_folder(uri, bucket, dest, folder):
    index = {INDEX: MODEL[INDEX].replace(b'"model-', f'"{folder}/model-'.encode())}
    staged = stage(bucket.upload(small_files() | index | inside(folder, MODEL), "nested"), dest)
    assert f"{folder}/{SHARD}" in staged.main_shards


@pytest.mark.parametrize(
    "path", ["best/config.json", ".hidden/notes.txt", "corpus.txt.part", "2_Dense/model.fp16.safetensors"]
)
def test_include_brings_a_file_back(staged_from, path):
    kept = MODEL | inside("2_Dense", PART)
    extra = {".hidden/notes.txt": b"x", "corpus.txt.part": b"x", "2_Dense/model.fp16.safetensors": shard("a")}
    assert staged_from(kept | extra | inside("best", MODEL), include=path) == {*kept, path}


@pytest.mark.parametrize("folder", ["last-checkpoint", "._____temp"])
def test_writes_to_a_skipped_folder_do_not_disturb_staging(uri, bucket, relay, dest, folder):
    bucket.upload(inside(folder, MODEL))
    write = faults.call(lambda: bucket.put(f"model/{folder}/{len(relay.requests)}.txt", b"x"))
    relay.inject(write, when=faults.reads("/tokenizer.json"))
    assert on_disk(stage(uri, dest).path) == staged_form(MODEL)


@pytest.mark.parametrize("name", ["onnx", ".venv", "scratch"])
def test_a_dangling_link_is_harmless_where_a_folder_of_its_name_is_skipped(tmp_path, dest, name):
    (write_files(MODEL, tmp_path / "source") / name).symlink_to("nowhere")
    assert on_disk(stage(tmp_path / "source", dest, exclude="scratch/").path) == staged_form(MODEL)


def test_a_hidden_folder_is_not_listed(uri, bucket, relay, dest):
    bucket.upload({"._____temp/a.txt": b"x"})
    stage(uri, dest)
    assert not [request for request in relay.requests if "_____temp" in str(request.query)]


def test_a_digest_list_may_have_a_hidden_file_that_the_load_leaves_out(uri, bucket, dest):
    bucket.upload(sealed(MODEL | {".hidden/notes.txt": b"x"}))
    assert stage(uri, dest).manifest.files.keys() == {*MODEL, "modelstage.digests.json"}


def in_folder(folder):
    index = {INDEX: MODEL[INDEX].replace(b'"model-', f'"{folder}/model-'.encode())}
    return small_files() | index | inside(folder, MODEL) | {f"{folder}/.sync/a": b"x", ".other/a": b"x"}


# As release 0.2.0 printed them. Never regenerate these.
RELEASED = [
    (
        "4c6e7c1b71f404f5",
        MODEL | inside("last-checkpoint", MODEL) | {"._____temp/a": b"x", f"{SHARD}.part": b"x"},
    ),
    (
        "4c6e7c1b71f404f5",
        MODEL | {"model.fp16.safetensors": MODEL[SHARD], "model.safetensors.index.fp16.json": b"{}"},
    ),
    ("cfc57ff75e4d5518", ADAPTER | inside("best", ADAPTER) | small_files()),
    ("6c68aa234bdd8964", in_folder("weights")),
    ("1ef5d443ba47754f", in_folder(".weights")),
    ("00bd85cb87822a10", in_folder("a/.b")),
]


@pytest.mark.parametrize(("revision", "files"), RELEASED, ids=range(len(RELEASED)))
def test_a_released_revision_keeps_its_value(uri, bucket, dest, revision, files):
    assert stage(bucket.upload(files, "pinned"), dest).revision[:16] == revision
