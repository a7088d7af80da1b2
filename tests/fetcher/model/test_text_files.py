"""Templates, vocabularies and remote code are judged as the installed transformers reads them."""

import base64
import codecs
import gzip
import io
import lzma

import pytest

from modelstage import ModelstageError
from testbed.checkpoints import checkpoint, to_json, write_files
from tests.fetcher.model.planning import decide, refusal, without

MODEL = checkpoint(shards=1)
NO_TOKENIZER = without(MODEL, "tokenizer.json", "tokenizer_config.json")


def tokenizer_config(name, **members):
    return {"tokenizer_config.json": to_json({"tokenizer_class": name, **members})}


def sentencepiece_model():
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["hello he"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=10,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    return model.getvalue()


TEMPLATE = "{{ messages }}\né\n".encode()
BPE = {"vocab.json": to_json({"h": 0, "e": 1, "he": 2}), "merges.txt": b"#version: 0.2\nh e\n"}
TOKENS = [*(bytes([byte]) for byte in range(256)), b"he"]
TIKTOKEN = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
REMOTE = tokenizer_config("Own", auto_map={"AutoTokenizer": [None, "own.Own"]}) | {
    "own.py": b"from .helper import Base\n\nclass Own(Base):\n    pass\n",
    "helper.py": b"from transformers import PreTrainedTokenizerFast as Base\n",
}
OPENED = {
    "chat_template.jinja": MODEL | {"chat_template.jinja": TEMPLATE},
    "additional_chat_templates/tools.jinja": MODEL | {"additional_chat_templates/tools.jinja": TEMPLATE},
    "merges.txt": NO_TOKENIZER | tokenizer_config("GPT2Tokenizer") | BPE,
    "vocab.txt": NO_TOKENIZER
    | tokenizer_config("BertTokenizer")
    | {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhe\n"},
    "tiktoken.model": NO_TOKENIZER
    | tokenizer_config("PreTrainedTokenizerFast")
    | {"tiktoken.model": TIKTOKEN},
    "own.py": MODEL | REMOTE,
    "helper.py": MODEL | REMOTE,
}
SAVED_AS = {
    "plain": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 without a mark": lambda data: data.decode().encode("utf-16-le"),
    "latin-1": lambda data: data + b"#\xe9 x\n",
    "gzip": gzip.compress,
    "xz": lzma.compress,
}


def as_loaded(files, folder):
    """What the tokenizer made of its files, or None if it failed."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(write_files(files, folder), trust_remote_code=True)
        return tokenizer.chat_template, tokenizer.get_vocab(), tokenizer.encode("he hello")
    except Exception:  # The tokenizers library raises the base class.
        return None


def refused_path(files):
    try:
        decide(files)
    except ModelstageError as error:
        if error.reason.slug != "text_unreadable":
            raise
        return error.facts["path"]
    return None


@pytest.fixture(autouse=True, scope="module")
def _private_caches(tmp_path_factory):
    """Python finds remote code only in the first such folder that a process uses."""
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        yield


@pytest.mark.parametrize("path", OPENED)
def test_a_file_is_named_exactly_when_transformers_fails_on_it_or_misreads_it(tmp_path, path):
    cases = {form: OPENED[path] | {path: save(OPENED[path][path])} for form, save in SAVED_AS.items()}
    loaded = {form: as_loaded(files, tmp_path / str(n)) for n, (form, files) in enumerate(cases.items())}
    assert loaded["plain"]
    expected = {form: None if loaded[form] == loaded["plain"] else path for form in cases}
    if loaded["bom"] not in (None, loaded["plain"]):  # It serves, so it must go on staging.
        expected["bom"] = None
        (warning,) = decide(cases["bom"]).warnings
        assert f"cannot be served as it is. {path} begins with a byte order mark" in warning
    assert {form: refused_path(files) for form, files in cases.items()} == expected


def test_a_binary_vocabulary_is_refused_only_if_it_was_compressed(tmp_path):
    plain = NO_TOKENIZER | tokenizer_config("LlamaTokenizer") | {"tokenizer.model": sentencepiece_model()}
    packed = plain | {"tokenizer.model": gzip.compress(plain["tokenizer.model"])}
    assert as_loaded(plain, tmp_path / "plain")
    assert decide(plain).warnings == []
    assert not as_loaded(packed, tmp_path / "packed")
    assert refused_path(packed) == "tokenizer.model"


@pytest.mark.parametrize(
    ("form", "cause"),
    [("utf-16", "UTF-16"), ("latin-1", "byte 19 "), ("gzip", "with gzip")],
)
def test_a_refusal_names_the_cause(form, cause):
    assert cause in refusal("text_unreadable", MODEL | {"chat_template.jinja": SAVED_AS[form](TEMPLATE)})


def test_an_empty_line_among_the_merges_is_refused(tmp_path):
    files = OPENED["merges.txt"] | {"merges.txt": BPE["merges.txt"] + b"\n"}
    assert not as_loaded(files, tmp_path)
    assert "empty line" in refusal("text_unreadable", files)


@pytest.mark.parametrize("path", ["chat_template.jinja", "merges.txt"])
def test_an_empty_file_that_is_opened_gets_a_warning(path):
    (warning,) = decide(OPENED[path] | {path: b""}).warnings
    assert f"cannot be served as it is. {path} is" in warning


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_without_its_merges_gets_a_warning(tmp_path, name):
    whole = OPENED["merges.txt"] | tokenizer_config(name)
    files = without(whole, "merges.txt")
    assert as_loaded(files, tmp_path / "without") != as_loaded(whole, tmp_path / "whole")
    assert "merges.txt is missing" in decide(files).warnings[0]


def test_a_character_may_lie_across_the_pieces_in_which_a_large_file_is_checked():
    text = b"x" + "😀".encode() * 600_000
    assert refused_path(MODEL | {"chat_template.jinja": text}) is None
    cut = MODEL | {"chat_template.jinja": text[:-1]}
    assert f"byte {len(text) - 4} " in refusal("text_unreadable", cut)


@pytest.mark.parametrize("path", ["merges.txt", "tokenizer.model", "convert.py", "notes.json"])
def test_an_unreadable_file_that_nothing_opens_is_only_a_warning(tmp_path, path):
    files = MODEL | {path: gzip.compress(b"text\n")}
    assert as_loaded(files, tmp_path)
    (warning,) = decide(files).warnings
    assert warning.startswith(f"{path} cannot be read")


@pytest.mark.parametrize("path", ["vocab_zh.txt", "lid.model"])
def test_a_vocabulary_of_another_name_matters_only_if_remote_code_quotes_it(tmp_path, path):
    files = OPENED["merges.txt"] | {path: "词".encode("utf-16")}
    assert as_loaded(files, tmp_path)
    assert refused_path(files) is None
    assert refused_path(files | REMOTE | {"helper.py": f"NAME = {path!r}".encode()}) == path


@pytest.mark.parametrize(
    "files",
    [
        tokenizer_config("Qwen2Tokenizer"),
        tokenizer_config("GPT2Tokenizer") | {"merges.txt": BPE["merges.txt"]},
        tokenizer_config("LlamaTokenizer") | {"tokenizer.model": b""},
        tokenizer_config("Qwen2Tokenizer") | {"tokenizer/tokenizer.json": MODEL["tokenizer.json"]},
        REMOTE | {"helper.py": REMOTE["helper.py"] + b"NAMES = {'vocab_file': 'words.dat'}\n"},
    ],
    ids="+".join,
)
def test_a_tokenizer_without_a_vocabulary_gets_the_warning_of_no_tokenizer(tmp_path, files):
    loaded = as_loaded(NO_TOKENIZER | files, tmp_path)
    assert loaded is None or not any("h" in token for token in loaded[1])
    (warning,) = decide(NO_TOKENIZER).warnings
    assert decide(NO_TOKENIZER | files).warnings == [warning]


@pytest.mark.parametrize(
    "files",
    [
        *OPENED.values(),
        NO_TOKENIZER | tokenizer_config("ByT5Tokenizer"),
        NO_TOKENIZER | {"tekken.json": to_json({"vocab": []})},
        NO_TOKENIZER | REMOTE | {"helper.py": b"NAMES = {'vocab_file': 'words.dat'}\n", "words.dat": b"he"},
    ],
)
def test_a_tokenizer_that_has_its_vocabulary_or_needs_none_gets_no_warning(files):
    assert decide(files).warnings == []
