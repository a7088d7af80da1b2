"""Everything is staged except what is known to be unneeded."""

import pytest

from modelstage import stage
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, shard, shard_names, small_files, to_json
from tests.fetcher.model.planning import decide, refusal, without
from tests.fetcher.outcomes import logged

MODEL = checkpoint()
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}
NEEDED = """
    chat_template.jinja additional_chat_templates/tools.jinja merges.txt qwen.tiktoken tekken.json
    tokenizer.model spiece.model modeling_x.py code/__init__.py 1_Pooling/config.json LICENSE
    2_Dense/model.safetensors 3_Dense/pytorch_model.bin audio_tokenizer/model.safetensors
    vision-lora/adapter_model.safetensors vision-lora/adapter_config.json sparse_linear.pt
    mm_projector.bin am.mvn never-seen.before originals/notes.txt
"""
UNNEEDED = """
    original/consolidated.00.pth original/params.json metal/model.bin onnx/config.json ONNX/model.onnx_data
    openvino/openvino_model.xml .git/HEAD .cache/huggingface/x.lock checkpoint-500/model.safetensors
    pytorch_model.bin pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json consolidated.00.pth
    tf_model.h5 flax_model.msgpack rust_model.ot model.Q4_K_M.gguf model.onnx optimizer.pt
    optimizer.safetensors rng_state_0.pth training_args.bin global_step9/x.pt assets/logo.PNG README.md
    .DS_Store ._config.json ._model.safetensors __MACOSX/x Thumbs.db config.json~ config.json:Zone.Identifier
    .gitattributes sub_$folder$ sub/.keep sub/.bzEmpty modelstage.json .modelstage/owned.json
"""


def content(path):
    return shard(["weight"]) if path.endswith(".safetensors") else b"{}"


@pytest.mark.parametrize("path", NEEDED.split())
def test_a_file_that_a_model_may_need_is_staged_whole(path):
    plan = decide(MODEL | {path: content(path)})
    assert plan.files.keys() == {path, INDEX, *small_files()}
    assert (list(plan.shards), plan.skipped, plan.warnings) == (shard_names(MODEL), {}, [])


@pytest.mark.parametrize("path", UNNEEDED.split())
def test_a_file_that_is_known_to_be_unneeded_is_skipped_with_a_reason(path):
    plan = decide(MODEL | {path: content(path)})
    assert plan.skipped[path]
    assert plan.revision == decide(MODEL).revision


def test_size_skips_a_pickle_but_never_a_tokenizer_or_an_index():
    large = dict.fromkeys(["tokenizer.json", INDEX, "tokenizer.model", "weights.pt"], 300 << 20)
    plan = decide(MODEL | {"tokenizer.model": b"x", "weights.pt": b"x"}, sizes=large)
    assert list(plan.skipped) == ["weights.pt"]


@pytest.mark.parametrize("pattern", ["onnx", "onnx/", "onnx/*", "*.onnx", "onnx/model.onnx"])
def test_include_overrides_a_rule_and_exclude_overrides_include(pattern):
    files = MODEL | {"onnx/model.onnx": b"x"}
    assert "onnx/model.onnx" in decide(files, include=(pattern,)).files
    assert decide(files, include=("*",), exclude=(pattern,)).skipped == {"onnx/model.onnx": "excluded"}


def test_include_reaches_into_a_skipped_folder_of_a_real_store(uri, bucket, dest):
    bucket.upload({"original/a/keep.txt": b"x", "original/a/other.txt": b"x", "modelstage.json": b"x"})
    staged = stage(uri, dest, include=["original/a/keep.*", "modelstage.json"])
    assert staged.manifest.files.keys() == {*MODEL, "original/a/keep.txt"}


def test_kserves_patterns_are_followed_and_ignore_wins(uri, dest, setenv):
    setenv({"STORAGE_ALLOW_PATTERNS": '["*.safetensors", "*config.json"]'})
    setenv({"STORAGE_IGNORE_PATTERNS": "generation_*, *.md"})
    assert stage(uri, dest).manifest.files.keys() == {
        *shard_names(MODEL),
        "config.json",
        "tokenizer_config.json",
    }


def test_what_is_skipped_is_logged_with_the_reason(uri, bucket, dest, caplog):
    bucket.upload({"logo.png": b"x", "onnx/model.onnx": b"x"})
    stage(uri, dest)
    skipped = {event["why"]: event["paths"] for event in logged(caplog, "skipped")}
    assert skipped == {"picture": ["logo.png"], "weights for another framework": ["onnx/"]}


def test_the_budget_is_checked_before_a_file_is_downloaded(uri, bucket, relay, refused):
    bucket.put("model/corpus.txt", bytes(1 << 20))
    assert "corpus.txt (1.0 MiB)" in refused("limit_exceeded", uri, max_staged_size="1Mi")
    assert not any(map(faults.reads("corpus"), relay.requests))


def test_excluding_what_is_needed_is_named():
    assert "config.json is needed but excluded" in refusal("file_missing", MODEL, exclude=("config.json",))
    assert "(excluded)" in refusal("shard_missing", MODEL, exclude=("*00002-of*",))
    assert "Every shard is excluded" in refusal("shard_missing", MODEL, exclude=("model*",))


def test_remote_code_is_never_imported_and_a_missing_module_is_named():
    auto_map = {"AutoConfig": "here.C", "AutoModel": "gone.M", "AutoTokenizer": ["org/repo--far.T", None]}
    plan = decide(MODEL | small_files(auto_map=auto_map) | {"here.py": b"raise SystemExit"})
    assert plan.warnings == ["auto_map in config.json names gone.py, which is missing."]


@pytest.mark.parametrize(
    "path", ["tokenizer.model", "vocab.txt", "vocab.json", "qwen.tiktoken", "tekken.json"]
)
def test_any_tokenizer_file_will_do(path):
    bare = without(MODEL, "tokenizer.json", "tokenizer_config.json")
    assert decide(bare | {path: b"{}"}).warnings == []
    assert "no tokenizer" in decide(bare).warnings[0]


def test_a_missing_config_is_named():
    assert "config.json is missing" in refusal("file_missing", without(MODEL, "config.json"))


@pytest.mark.parametrize(
    "path", ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
)
def test_a_missing_sentence_transformers_module_is_named(path):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": folder, "type": f"sentence_transformers.models.{k}"} for folder, k in kinds.items()]
    parts = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    files = MODEL | {"modules.json": to_json(modules)} | {part: content(part) for part in parts}
    assert decide(files).warnings == []
    assert path in refusal("file_missing", without(files, path))


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_staged_whole(weights):
    plan = decide({"adapter_config.json": b"{}", weights: content(weights), "config.json": b"{}"})
    assert (plan.kind, plan.shards) == ("adapter", {})
    assert weights in plan.files


def test_an_adapter_needs_its_weights_and_does_not_hide_a_model_beside_it():
    assert "adapter_model.safetensors" in refusal("file_missing", {"adapter_config.json": b"{}"})
    plan = decide(MODEL | ADAPTER)
    assert (plan.kind, list(plan.shards)) == ("model", shard_names(MODEL))


def test_a_config_without_weights_is_named():
    assert "no .safetensors" in refusal("shard_missing", small_files())
