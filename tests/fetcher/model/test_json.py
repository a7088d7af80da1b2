"""JSON files are judged as the installed vLLM and transformers judge them."""

import codecs
import json

import pytest

from modelstage import ModelstageError
from testbed.checkpoints import INDEX, checkpoint, shard, shard_names, to_json, write_files
from tests.fetcher.model.planning import decide, refusal

POOLING = {"type": "sentence_transformers.models.Pooling", "path": "pool"}
MODEL = checkpoint(shards=1) | {
    "special_tokens_map.json": to_json({"eos_token": "</s>"}),
    "added_tokens.json": to_json({"hello": 2}),
    "modules.json": to_json([POOLING]),
    "pool/config.json": to_json({"pooling_mode_mean_tokens": True}),
    "sentence_bert_config.json": to_json({"max_seq_length": 8}),
    "params.json": to_json({"dim": 8}),
    "tekken.json": to_json({"vocab": []}),
    "vocab.json": to_json({"hello": 2}),
    "notes.json": to_json({"by": "me"}),
}


def first_member_twice(data):
    value = json.loads(data)
    first = next(iter((value[0] if isinstance(value, list) else value).items()))
    return data.replace(b"{", json.dumps(dict([first])).encode()[:-1] + b",", 1)


SAVED_AS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "padded": lambda data: b"\n\t " + data + b" \n\n",
    "duplicate key": first_member_twice,
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 without a mark": lambda data: data.decode().encode("utf-16-be"),
    "latin-1": lambda data: data.replace(b'"', b'"\xe9', 1),
    "comment": lambda data: b"// edited\n" + data,
    "trailing comma": lambda data: data[:-1] + b"," + data[-1:],
    "cut short": lambda data: data[:-1],
    "empty": lambda data: b"",
}


def vllm_reads(files, folder):
    """Whether the readers that an engine starts with take every file that they open."""
    from transformers import AutoConfig, GenerationConfig
    from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files
    from vllm.tokenizers import get_tokenizer
    from vllm.transformers_utils import config

    path = str(write_files(files, folder))
    try:
        AutoConfig.from_pretrained(path, trust_remote_code=False)
        GenerationConfig.from_pretrained(path)  # vLLM hides this one's failure, and loses the stop tokens.
        get_tokenizer(path)
        config.get_pooling_config(path)
        config.get_sentence_transformer_tokenizer_config(path)
        filter_duplicate_safetensors_files([f"{path}/{name}" for name in shard_names(files)], path, INDEX)
    except Exception:  # The tokenizers library raises the base class.
        return False
    return True


def is_accepted(files):
    try:
        decide(files)
    except ModelstageError as error:
        if error.reason.slug != "json_invalid":
            raise
        return False
    return True


def edited(path, **members):
    return {path: to_json(json.loads(MODEL[path]) | members)}


@pytest.mark.parametrize("path", [path for path in MODEL if path.endswith(".json")])
def test_a_file_is_refused_exactly_when_vllm_cannot_read_it(tmp_path, path):
    cases = {form: MODEL | {path: save(MODEL[path])} for form, save in SAVED_AS.items()}
    theirs = {form: vllm_reads(files, tmp_path / form) for form, files in cases.items()}
    assert {form: is_accepted(files) for form, files in cases.items()} == theirs
    assert theirs["crlf"]


@pytest.mark.parametrize(
    ("change", "loads"),
    [
        (edited("config.json", limit=[0.0, float("inf")], other=float("nan"), name="模型"), True),
        (edited(INDEX, metadata={"total_size": float("nan")}), True),
        (edited("tokenizer_config.json", model_max_length=10**30), True),
        (edited("config.json", auto_map={"AutoConfig": "absent.C", "AutoModel": "absent.M"}), True),
        (edited("tokenizer_config.json", added_tokens_decoder={}) | {"added_tokens.json": b"{"}, True),
        (edited("tokenizer_config.json", added_tokens_decoder={}) | {"special_tokens_map.json": b""}, True),
        ({"modules.json": b"null", "sentence_bert_config.json": b"[]"}, True),
        ({"tokenizer.json": MODEL["tokenizer.json"].replace(b'"type"', b'"dropout": NaN, "type"')}, False),
        ({"modules.json": to_json(POOLING)}, False),
        ({"config.json": b"[]"}, False),
        ({"tokenizer_config.json": b"null"}, False),
        ({INDEX: b"{}"}, False),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_odd_values_are_judged_as_vllm_judges_them(tmp_path, change, loads):
    assert (is_accepted(MODEL | change), vllm_reads(MODEL | change, tmp_path)) == (loads, loads)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("bom", "begins with a byte order mark"),
        ("utf-16", "UTF-16"),
        ("utf-16 without a mark", "UTF-16"),
        ("latin-1", "byte 5 is not UTF-8"),
        ("comment", "line 1 column 1"),
        ("empty", "it is empty"),
    ],
)
@pytest.mark.parametrize("path", ["config.json", INDEX])
def test_a_refusal_names_the_file_and_the_cause(path, form, cause):
    message = refusal("json_invalid", MODEL | {path: SAVED_AS[form](MODEL[path])})
    assert path in message
    assert cause in message


MISTRAL = {"consolidated.safetensors": shard(["tok_embeddings.weight"])}


@pytest.mark.parametrize(
    ("path", "opened", "unopened"),
    [
        ("preprocessor_config.json", edited("config.json", vision_config={}), {}),
        ("hf_quant_config.json", {}, edited("config.json", quantization_config={"quant_method": "fp8"})),
        ("params.json", MISTRAL, {}),
        ("tekken.json", MISTRAL, {}),
        ("tokenizer.json", {}, MISTRAL),
    ],
)
def test_a_broken_file_is_only_a_warning_for_a_model_that_does_not_use_it(path, opened, unopened):
    assert path in refusal("json_invalid", MODEL | opened | {path: b"{"})
    (warning,) = decide(MODEL | unopened | {path: b"{"}).warnings
    assert f"{path} does not parse" in warning
