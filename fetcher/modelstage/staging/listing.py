"""Finding the model's folder in a store, and listing what may belong to it."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Sequence

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import limits
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX
from modelstage.model.listing import Listing, Page, StoredObject
from modelstage.model.skip_rules import Selection, marks_a_model
from modelstage.model.tensor_index import parse_index
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest
from modelstage.staging.reuse import OnDisk, reader_of
from modelstage.stores.interface import Store
from modelstage.stores.location import Location
from modelstage.system.tasks import gather_or_cancel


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
            below |= (
                {name[len(prefix) :] for name in page.folders if name.startswith(prefix)} - folders - {""}
            )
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
