"""The files other than JSON that vLLM opens: templates, vocabularies and remote code."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection

from modelstage.model import contents

_TEMPLATE = re.compile(r"(chat_template|additional_chat_templates/[^/]+)\.jinja")
_WORD_LIST = re.compile(r"(merges|dict|[^/]*vocab[^/]*)\.txt|bpe\.codes|[^/]+\.tokenizer")
_TIKTOKEN = re.compile(r"[^/]+\.tiktoken|tiktoken\.model")
_SENTENCEPIECE = re.compile(r"[^/]+\.(model(\.v\w+)?|spm)")  # Or tiktoken's text under such a name.
_VOCABULARY = re.compile(
    r"tokenizer(\.[^/]+)?\.jsonl?|[^/]*tekken[^/]*\.json|[^/]*vocab[^/]*\.(json|txt)"
    r"|[^/]+\.(model(\.v\w+)?|spm|tiktoken|tokenizer)"
)
_STANDARD_VOCABULARY = re.compile(
    r"(merges|dict|vocab)\.txt|bpe\.codes|(source|target)\.spm|[^/]+\.tiktoken"
    r"|(tokenizer|spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model(\.v\w+)?"
)
_WITHOUT_VOCABULARY = re.compile(r"(ByT5|Canine|Perceiver|Dia|Myt5)Tokenizer", re.IGNORECASE)
_CODE = re.compile(r"[^/]+\.py")
_OTHER_TEXT = (".json", ".jsonl", ".txt", ".jinja", ".py", ".yaml", ".yml", ".model", ".tiktoken")
_RELATIVE_IMPORT = re.compile(rb"(?:from|import)[ \t]+\.(\w{1,255})")
_QUOTED_NAME = re.compile(rb"""["']([\w.-]{1,255})(?=["'])""")


def is_text(path: str) -> bool:
    return any(kind.fullmatch(path) for kind in (_TEMPLATE, _WORD_LIST, _TIKTOKEN, _CODE))


def is_template(path: str) -> bool:
    return bool(_TEMPLATE.fullmatch(path))


def is_standard_vocabulary(path: str) -> bool:
    """Under any other name, a file is opened only by remote code that quotes it."""
    return bool(_STANDARD_VOCABULARY.fullmatch(path))


def fault_in(data: bytes, path: str, *, whole: bool, entry_point: bool) -> str | None:
    """Why transformers would fail on the file, or misread it. `entry_point` is code that a config names."""
    # Base64 and Python's import pass over a byte order mark. A template or word list takes it for text.
    if (
        _SENTENCEPIECE.fullmatch(path)
        or _TIKTOKEN.fullmatch(path)
        or (_CODE.fullmatch(path) and not entry_point)
        or is_template(path)
        or ("vocab" in path and path.endswith(".txt"))
    ):
        data = data.removeprefix(BOM_UTF8)
    if is_text(path):
        if _WORD_LIST.fullmatch(path) and b"\r" in data and b"\n" not in data:
            return "its lines end in a carriage return alone"
        blank = path == "merges.txt" and re.search(rb"\n\r?\n", data)
        return contents.text_fault(data, whole=whole) or ("it has an empty line" if blank else None)
    if _SENTENCEPIECE.fullmatch(path):
        return contents.signature_fault(data)
    return contents.compression_fault(data) if path.endswith(_OTHER_TEXT) else None


def with_imports(modules: Collection[str], paths: Collection[str], read: Callable[[str], bytes]) -> set[str]:
    """The modules that are there, and all that they import from their folder."""
    found = {module for module in modules if module in paths}
    unread = list(found)
    while unread:
        for match in _RELATIVE_IMPORT.finditer(read(unread.pop())):
            if (module := f"{match[1].decode()}.py") in paths and module not in found:
                found.add(module)
                unread.append(module)
    return found


def files_quoted(code: Collection[str], paths: Collection[str], read: Callable[[str], bytes]) -> set[str]:
    """The data files that these modules name."""
    named = (match[1].decode() for module in code for match in _QUOTED_NAME.finditer(read(module)))
    return {name for name in named if name in paths and not name.endswith(("config.json", ".py"))}


def has_vocabulary(
    paths: Collection[str], tokenizer_class: object, code: Collection[str], read: Callable[[str], bytes]
) -> bool:
    """Whether the tokenizer has what it needs to encode. `code` is its own, if it brings any."""
    if any(map(_VOCABULARY.fullmatch, paths)) or _WITHOUT_VOCABULARY.match(str(tokenizer_class)):
        return True
    # Remote code chooses its file's name, or works on bytes and asks for no file.
    return bool(code) and (
        bool(files_quoted(code, paths, read)) or not any(b"vocab_file" in read(module) for module in code)
    )
