"""Finds the model's folder in a store, and lists what belongs to it rather than to another model."""

import contextlib
import functools
import json
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import limits
from modelstage.model.headers import parse_index
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX, Layout, has_tokenizer
from modelstage.model.listing import Listing, Page, StoredObject
from modelstage.model.skip_rules import Selection, marks_a_model
from modelstage.staged import StagedModel
from modelstage.staging.request import OnDisk, StageRequest, reader_of
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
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


async def list_model(
    store: Store, request: StageRequest, earlier: StagedModel | None = None
) -> tuple[Location, Listing]:
    """The folder that the user meant, and what is in it. `earlier` may spare reading the index."""
    folder, *others = request.source.spellings()
    page = await store.list_page(folder.prefix)
    for other in others:
        with contextlib.suppress(ModelstageError):  # Some stores refuse to list an odd prefix.
            if not (page.folders or _holds_files(page)) and await store.peek(other.prefix):
                folder, page = other, await store.list_page(other.prefix)
    if f"{folder.prefix}snapshots/" in page.folders and not any(marks_a_model(o.key) for o in page.objects):
        folder = await _snapshot(store, folder)
        page = await store.list_page(folder.prefix)
    listing = await list_tree(store, folder.prefix, request.selection.skips_folder, page)
    # A hidden folder is listed only if an index points into it, or into the folder that it lies in.
    skips_folder = functools.partial(request.selection.skips_folder, hidden=False)
    skipped = listing.skipped_folders
    if hidden := [name for name in skipped if not skips_folder(name)]:
        named = await _indexed_folders(store, listing, reader_of(request, earlier))
        roots = [name for name in hidden if name.partition("/")[0] in named]
        more = await list_tree(store, folder.prefix, skips_folder, roots=roots)
        listing = Listing(listing.objects | more.objects, listing.folders | more.folders, skipped)
    return folder, listing


async def list_tree(
    store: Store,
    prefix: str,
    skips_folder: Callable[[str], str | None],
    first: Page | None = None,
    *,
    roots: Sequence[str] = ("",),
) -> Listing:
    """Every object below the prefix, or below `roots` in it. Folders that are skipped are not entered."""
    objects: dict[str, StoredObject] = {}
    skipped: dict[str, str] = {}
    folders: set[str] = set()
    pages = key_bytes = 0

    async def walk(folder: str, page: Page | None) -> None:
        nonlocal pages, key_bytes
        page = page or await store.list_page(prefix + folder)
        below = set()
        while True:
            pages += 1
            key_bytes += sum(sys.getsizeof(item.key) for item in page.objects)
            objects.update(
                (item.key[len(prefix) :], item) for item in page.objects if item.key.startswith(prefix)
            )
            names = {name[len(prefix) :] for name in page.folders if name.startswith(prefix)}
            below |= names - folders - {""}
            folders.update(below)
            limits.check(len(objects) + len(folders), limits.MAX_KEYS, f"keys under {store.describe(prefix)}")
            limits.check(key_bytes, limits.MAX_KEY_BYTES, f"bytes in the keys of {store.describe(prefix)}")
            limits.check(pages, limits.MAX_PAGES, f"listing requests for {store.describe(prefix)}")
            if not page.token:
                break
            token, page = page.token, await store.list_page(prefix + folder, page.token)
            if page.token == token:
                problem = f"The listing of {store.describe(prefix + folder)} repeats one page without end."
                raise ModelstageError(Reason.STORE_REFUSED, problem, "Check the endpoint and any proxy.")
        skipped.update({name: why for name in below if (why := skips_folder(name))})
        entered = sorted(below - skipped.keys())
        for name in entered:
            limits.check(
                name.count("/"), limits.MAX_DEPTH, f"nested folders in {store.describe(prefix + name)}"
            )
        await gather_or_cancel(walk(name, None) for name in entered)

    await gather_or_cancel(walk(root, first) for root in roots)
    return Listing(dict(sorted(objects.items())), frozenset(folders), skipped)


async def _indexed_folders(store: Store, listing: Listing, on_disk: OnDisk) -> set[str]:
    shards: set[str] = set()
    for path in listing.objects.keys() & {HF_INDEX, MISTRAL_INDEX}:
        if (index := listing.objects[path]).size <= limits.MAX_INDEX_BYTES:
            data = on_disk(path, index) or await store.read(index)
            with contextlib.suppress(ModelstageError):  # If it is used, planning says what is wrong with it.
                shards.update(parse_index(data, path).values())
    return {shard.partition("/")[0] for shard in shards}


def _holds_files(page: Page) -> bool:
    """Consoles and sync tools leave a marker behind, so a folder that is listed may hold nothing."""
    names = (item.key.rpartition("/")[2] for item in page.objects)
    return bool(page.token) or any(name and not Selection().skips_file(name, 0, False) for name in names)


async def _snapshot(store: Store, cache: Location) -> Location:
    """In a Hugging Face cache, the snapshot that `main` points to. With none at all, the folder itself."""
    prefix = cache.prefix
    refs, page = await gather_or_cancel(
        [store.list_page(f"{prefix}refs/"), store.list_page(f"{prefix}snapshots/")]
    )
    main = next((item for item in refs.objects if item.key == f"{prefix}refs/main"), None)
    if main:
        commit = (await store.read(main, 0, min(main.size, 256))).decode("utf-8-sig", "replace").strip()
        if re.fullmatch(r"\w+", commit):
            return cache.at(f"{prefix}snapshots/{commit}/")
    pages = await gather_or_cancel(map(store.list_page, page.folders))
    filled = [folder for folder, inside in zip(page.folders, pages, strict=True) if _holds_files(inside)]
    if len(filled := filled or page.folders) <= 1:
        return cache.at(filled[0]) if filled else cache
    raise ModelstageError(
        Reason.MODEL_AMBIGUOUS,
        f"{cache} is a Hugging Face cache with no usable refs/main.",
        f"Name one snapshot: {abbreviate([cache.uri(folder) for folder in filled])}.",
        uri=str(cache),
    )


@dataclass(frozen=True)
class _SubModel:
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
    """Tells another whole model in a sub-folder from a part of this one. In doubt, it is a part."""
    found = [] if layout.kind == "tokenizer" else _find_sub_models(listing, layout)
    texts = await _read_texts(store, layout, on_disk) if found and layout.kind != "adapter" else {}
    if not found or texts is None:
        return layout
    named = _named_folders((sub.folder for sub in found), texts)
    others = set()

    async def judge(sub: _SubModel) -> None:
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


def _find_sub_models(listing: Listing, layout: Layout) -> list[_SubModel]:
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
            found.append(_SubModel(f"{folder}/", copy or trained, alone, files.get("config.json")))
    return found


def _is_another_model(sub: _SubModel, config: bytes, main_config: bytes) -> bool:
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
