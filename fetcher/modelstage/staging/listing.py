"""Finding the model's folder in a bucket, and listing what may belong to it."""

import asyncio
import contextlib
import difflib
import re
from collections.abc import Callable

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import limits
from modelstage.model.listing import Listing, StoredObject
from modelstage.model.skip_rules import marks_a_model
from modelstage.stores.s3.discovery import first_page
from modelstage.stores.s3.responses import Page, not_s3
from modelstage.stores.s3.store import Store
from modelstage.stores.s3.uri import Location
from modelstage.system.tasks import gather_or_cancel

_SEARCH_FOLDERS = 40  # How far to look for a suggestion; the answer is "no" either way.
_SEARCH_SECONDS = 2.5


async def locate(store: Store, source: Location) -> tuple[Location, Page]:
    """The folder that the user meant, and the first page of its listing."""
    likeliest, *others = source.spellings()
    source, page = likeliest, await first_page(store, likeliest.prefix)
    for other in others:
        if not (page.objects or page.folders or page.token):
            with contextlib.suppress(ModelstageError):  # Some stores refuse to list an odd prefix.
                found = await store.list_page(other.prefix, once=True)
                source, page = (other, found) if found.objects or found.folders else (source, page)
    snapshots = f"{source.prefix}snapshots/"
    if snapshots in page.folders and not any(marks_a_model(item.key) for item in page.objects):
        source = Location(source.bucket, await _snapshot(store, source.prefix))
        page = await store.list_page(source.prefix)
    return source, page


async def list_tree(
    store: Store, prefix: str, skips_folder: Callable[[str], str | None], first: Page | None = None
) -> Listing:
    """Every object below the prefix, without entering the folders that are skipped."""
    objects: dict[str, StoredObject] = {}
    skipped: dict[str, str] = {}
    folders: set[str] = set()
    pages = 0

    async def walk(folder: str, page: Page | None) -> None:
        nonlocal pages
        page = page or await store.list_page(prefix + folder)
        below = set()
        while True:
            pages += 1
            objects.update(
                (item.key[len(prefix) :], item) for item in page.objects if item.key.startswith(prefix)
            )
            below |= (
                {name[len(prefix) :] for name in page.folders if name.startswith(prefix)} - folders - {""}
            )
            folders.update(below)
            limits.check(len(objects) + len(folders), limits.MAX_KEYS, f"keys under {store.uri(prefix)}")
            limits.check(pages, limits.MAX_PAGES, f"listing requests for {store.uri(prefix)}")
            if not page.token:
                break
            token, page = page.token, await store.list_page(prefix + folder, page.token)
            if page.token == token:
                raise not_s3(f"The listing of {store.uri(prefix + folder)} repeats one page without end.")
        skipped.update({name: why for name in below if (why := skips_folder(name))})
        entered = sorted(below - skipped.keys())
        for name in entered:
            limits.check(name.count("/"), limits.MAX_DEPTH, f"nested folders in {store.uri(prefix + name)}")
        await gather_or_cancel(walk(name, None) for name in entered)

    await walk("", first)
    return Listing(dict(sorted(objects.items())), frozenset(folders), skipped)


async def no_model(store: Store, source: Location) -> ModelstageError:
    """The failure for a folder without a model, with the places nearby that have one."""
    found: list[str] = []
    is_file = False
    name = source.prefix.removesuffix("/")
    parent = name[: name.rfind("/") + 1]

    async def look(prefix: str) -> list[str]:
        nonlocal is_file
        try:
            page = await store.list_page(prefix, once=True)
        except ModelstageError:
            return []  # The policy may allow no more than the model's own folder.
        is_file = is_file or any(item.key == name and item.size for item in page.objects)
        if prefix != source.prefix and any(marks_a_model(item.key) for item in page.objects):
            found.append(prefix)
            return []
        return page.folders

    def likeness(prefix: str) -> float:
        return (
            -2.0 if prefix.startswith(source.prefix) else -difflib.SequenceMatcher(None, prefix, name).ratio()
        )

    seen: set[str] = set()
    queue = [source.prefix, parent]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SEARCH_SECONDS):
            while batch := sorted(set(queue) - seen, key=likeness)[: min(10, _SEARCH_FOLDERS - len(seen))]:
                seen.update(batch)
                queue += [
                    folder for folders in await gather_or_cancel(map(look, batch)) for folder in folders
                ]

    problem = f"{source} is a file, not a folder." if is_file else f"There is no model in {source}"
    problem += "" if is_file else f" at {store.connection.url}."
    nearby = [str(Location(source.bucket, prefix)) for prefix in sorted(found, key=likeness)]
    remedy = "Name the folder that holds config.json and the safetensors files."
    return ModelstageError(
        Reason.MODEL_NOT_FOUND, problem, f"Did you mean {abbreviate(nearby)}?" if nearby else remedy
    )


async def _snapshot(store: Store, prefix: str) -> str:
    """In a synced Hugging Face cache, the snapshot that `main` points to."""
    refs, page = await gather_or_cancel(
        [store.list_page(f"{prefix}refs/"), store.list_page(f"{prefix}snapshots/")]
    )
    main = next((item for item in refs.objects if item.key == f"{prefix}refs/main"), None)
    if main:
        commit = (await store.read(main, 0, min(main.size, 256))).decode("utf-8-sig", "replace").strip()
        if re.fullmatch(r"\w+", commit):
            return f"{prefix}snapshots/{commit}/"
    if len(page.folders) == 1:
        return page.folders[0]
    raise ModelstageError(
        Reason.MODEL_AMBIGUOUS,
        f"{store.uri(prefix)} is a Hugging Face cache with no usable refs/main.",
        f"Name one snapshot: {abbreviate([store.uri(folder) for folder in page.folders])}.",
    )
