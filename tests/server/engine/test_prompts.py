"""What would give wrong prompts is refused, unless the engine's arguments supply the file."""

from codecs import BOM_UTF8

import pytest

from modelstage import ModelstageError, stage
from modelstage_vllm.engine.model_checks import check_prompts
from testbed.checkpoints import checkpoint, shard, to_json, write_files
from tests.fetcher.model.planning import without

MODEL = checkpoint(shards=1)
TEMPLATE = b"{{ messages }}"
MISTRAL = {"consolidated.safetensors": shard(["w"]), "params.json": b"{}", "tekken.json": b"{}"}
BAD_TEMPLATES = {
    "byte order mark": {"chat_template.jinja": BOM_UTF8 + TEMPLATE},
    "empty": {"chat_template.jinja": b""},
    "blank": {"chat_template.jinja": b"\r\n"},
    "for tools": {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": b""},
    "empty in the config": {"tokenizer_config.json": to_json({"chat_template": ""})},
    "one of several": {"tokenizer_config.json": to_json({"chat_template": [{"name": "a", "template": ""}]})},
    "a processor's": {"chat_template.json": to_json({"chat_template": ""}), "processor_config.json": b"{}"},
    "mark in the config": {"tokenizer_config.json": to_json({"chat_template": "\ufeff{{ messages }}"})},
}


@pytest.fixture
def verdict(tmp_path):
    def verdict(files, **arguments):
        try:
            check_prompts(stage(write_files(files, tmp_path / "source"), tmp_path / "dest"), arguments.get)
        except ModelstageError as error:
            return str(error)
        return "sound"

    return verdict


@pytest.mark.parametrize("fault", BAD_TEMPLATES)
def test_a_bad_template_is_refused_unless_none_of_the_models_is_used(verdict, fault):
    files = MODEL | BAD_TEMPLATES[fault]
    assert verdict(files).startswith("text_unreadable")
    assert "--chat-template" in verdict(files)
    assert verdict(files, chat_template="{{ messages }}" * 400) == "sound"
    assert verdict(files, skip_tokenizer_init=True) == "sound"
    assert verdict(files, tokenizer_mode="deepseek_v32") == "sound"
    assert verdict(files | MISTRAL) == "sound"
    assert verdict(files | MISTRAL, tokenizer_mode="hf").startswith("text_unreadable")


def test_a_template_file_takes_the_place_of_an_empty_one_in_the_config(verdict):
    assert (
        verdict(MODEL | BAD_TEMPLATES["empty in the config"] | {"chat_template.jinja": TEMPLATE}) == "sound"
    )


def test_no_vocabulary_is_refused_unless_no_tokenizer_is_wanted(verdict):
    files = without(MODEL, "tokenizer.json")
    assert verdict(files, chat_template="{{ messages }}").startswith("file_missing")
    assert verdict(files, skip_tokenizer_init=True) == "sound"


def test_the_template_that_a_flag_names_is_held_to_the_same(verdict, tmp_path):
    (tmp_path / "own.jinja").write_bytes(BOM_UTF8 + TEMPLATE)
    assert "own.jinja begins with a byte order mark" in verdict(
        MODEL, chat_template=str(tmp_path / "own.jinja")
    )


def test_a_tokenizer_in_a_plain_folder_is_held_to_the_same(verdict, tmp_path):
    bad = MODEL | BAD_TEMPLATES["byte order mark"]
    assert f"In {tmp_path / 'bad'}: chat_template.jinja begins with" in verdict(
        MODEL, tokenizer=write_files(bad, tmp_path / "bad")
    )
    assert verdict(bad, tokenizer=str(write_files(MODEL, tmp_path / "sound"))) == "sound"
    assert verdict(bad, tokenizer="an-org/on-the-hub") == "sound"
