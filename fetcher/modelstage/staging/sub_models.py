"""Tells another whole model in a sub-folder from a part of this one. In doubt, it is a part."""

import contextlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model.layout import HF_INDEX, Layout, has_tokenizer
from modelstage.model.listing import Listing, StoredObject
from modelstage.staging.reuse import OnDisk
from modelstage.stores.interface import Store
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import gather_or_cancel

_MOST_TEXT = 4 * MIB  # With more settings and code than this, every sub-folder is kept unread.
_LARGEST_CONFIG = 256 * KIB
_WEIGHTS = re.compile(r"(adapter_model|model|pytorch_model|consolidated).*\.(safetensors|bin|pth)")
_STANDS_ALONE = {"generation_config.json", "params.json", HF_INDEX}
# vLLM's models open these by name, and no file of the checkpoint says so.
_OPENED_BY_VLLM = re.compile(r"((audio|speech)_tokenizer|whisper-large-v3|transformer|vision_encoder)/")
_DRAFT = r"draft|eagle|medusa|mtp|dflash|dspark|dfly|speculat"
_PART = re.compile(
    rf"{_DRAFT}|tokenizer|encoder|decoder|codec|vocoder|vae|projector|tower|vision|visual|audio|speech"
    r"|(^|/)\d{1,2}_[a-z]",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"(?!tokenizer_|generation_)[^/]*config[^/]*\.json|(modules|params)\.json")
# Only remote code reads YAML. Other YAML is a trainer's, and names its output.
_CODE = re.compile(r"[^/]*\.(py|ya?ml)")
_NO_PATH = re.compile(rb'"\w{0,64}(type|method|format)"\s{0,9}:\s{0,9}"[\w.-]{0,64}"')
_BETWEEN_NAMES = re.compile(rb"""["'/\r\n]|: """)


@dataclass(frozen=True)
class SubModel:
    """A sub-folder with weights, as the listing shows it."""

    folder: str
    certain: bool
    """A copy, a trainer's checkpoint, or anything beside an adapter, of which vLLM opens no sub-folder."""
    stands_alone: bool
    config: StoredObject | None


class _Config(msgspec.Struct):
    """The members of config.json that say what a model is, and where it was saved from."""

    model_type: str = ""
    architectures: msgspec.Raw = msgspec.Raw()
    saved_from: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="_name_or_path")


async def skip_other_models(store: Store, listing: Listing, layout: Layout, on_disk: OnDisk) -> Layout:
    found = [] if layout.kind == "tokenizer" else _find_sub_models(listing, layout)
    texts = await _read_texts(store, layout, on_disk) if found and layout.kind != "adapter" else {}
    if not found or texts is None:
        return layout
    named = _named_folders((sub.folder for sub in found), texts)
    others = set()

    async def judge(sub: SubModel) -> None:
        config = b""
        try:
            if not sub.certain and sub.config and sub.config.size <= _LARGEST_CONFIG:
                config = on_disk(f"{sub.folder}config.json", sub.config) or await store.read(sub.config)
        except ModelstageError as error:
            if error.reason not in (Reason.ACCESS_DENIED, Reason.LINK_BROKEN):
                raise
        if sub.certain or _is_another_model(sub, config, texts.get("config.json", b"")):
            others.add(sub.folder)

    await gather_or_cancel(judge(sub) for sub in found if sub.folder not in named)
    return layout.without(dict.fromkeys(others, "another whole model"))


async def _read_texts(store: Store, layout: Layout, on_disk: OnDisk) -> dict[str, bytes] | None:
    """The model's settings, and its code if they name any. None if that is too much."""
    texts: dict[str, bytes] = {}

    async def read(path: str) -> None:
        texts[path] = on_disk(path, layout.files[path]) or await store.read(layout.files[path])

    for kind in (_SETTINGS, _CODE):
        paths = list(filter(kind.fullmatch, layout.files))
        if sum(layout.files[path].size for path in (*texts, *paths)) > _MOST_TEXT:
            return None
        await gather_or_cancel(map(read, paths))
        if not any(b'"auto_map"' in text for text in texts.values()):
            break
    return texts


def _find_sub_models(listing: Listing, layout: Layout) -> list[SubModel]:
    """Those that may be other models. The configs decide, in `_is_another_model` and `_named_folders`."""
    contents: dict[str, dict[str, StoredObject]] = defaultdict(dict)
    for path, stored in listing.objects.items():
        folder, name = posixpath.split(path)
        contents[folder][name] = stored
    own = _weights(contents[""]).items()
    found = []
    for folder in sorted({posixpath.dirname(path) for path in layout.files} - {""}):
        files = contents[folder]
        if not (weights := _weights(files)):
            continue
        copy = layout.kind == "adapter" or weights.items() <= own
        adapter = "adapter_config.json" in files  # It may be there to be served with the model.
        trained = "trainer_state.json" in files and (not adapter or "checkpoint" in folder.lower())
        alone = not adapter and (has_tokenizer(files) or bool(_STANDS_ALONE & {*files}))
        opened = layout.kind != "adapter" and _OPENED_BY_VLLM.match(f"{folder}/")
        if not opened and (copy or not _PART.search(folder)):
            found.append(SubModel(f"{folder}/", copy or trained, alone, files.get("config.json")))
    return found


def _is_another_model(sub: SubModel, config: bytes, main_config: bytes) -> bool:
    theirs = _parse(config)
    architectures = bytes(theirs.architectures).lower()
    if re.search(_DRAFT.encode(), architectures):
        return False  # A speculative config may name any sub-folder.
    same_type = theirs.model_type and theirs.model_type == _parse(main_config).model_type
    return bool(sub.stands_alone or same_type or b"forcausallm" in architectures)


def _named_folders(folders: Iterable[str], texts: Mapping[str, bytes]) -> set[str]:
    """Those with a name that is a string, or a step of a path, in the model's settings or code."""
    names: set[bytes] = set()
    for path, text in texts.items():
        origin = bytes(_parse(text).saved_from) if path == "config.json" else b""
        names.update(_BETWEEN_NAMES.split(_NO_PATH.sub(b"", text.replace(origin, b"", 1))))
    return {
        folder
        for folder in folders
        for step in folder.split("/")[:-1]
        if names & {step.encode(errors="replace"), json.dumps(step)[1:-1].encode()}
    }


def _weights(files: Mapping[str, StoredObject]) -> dict[str, int]:
    return {name: stored.size for name, stored in files.items() if _WEIGHTS.fullmatch(name)}


def _parse(config: bytes) -> _Config:
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(config, type=_Config)
    return _Config()
