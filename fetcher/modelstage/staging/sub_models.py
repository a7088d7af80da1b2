"""Reads the few small files that tell whether a sub-folder with weights belongs to the model."""

from modelstage.errors import ModelstageError, Reason
from modelstage.model import sub_models
from modelstage.model.layout import Layout
from modelstage.model.listing import Listing
from modelstage.staging.reuse import OnDisk
from modelstage.stores.interface import Store
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import gather_or_cancel

_MOST_TEXT = 4 * MIB  # With more settings and code than this, every sub-folder is kept unread.
_LARGEST_CONFIG = 256 * KIB


async def skip_other_models(store: Store, listing: Listing, layout: Layout, on_disk: OnDisk) -> Layout:
    found = [] if layout.kind == "tokenizer" else sub_models.find_sub_models(listing, layout)
    texts = await _read_texts(store, layout, on_disk) if found and layout.kind != "adapter" else {}
    if not found or texts is None:
        return layout
    named = sub_models.named_folders((sub.folder for sub in found), texts)
    others = set()

    async def judge(sub: sub_models.SubModel) -> None:
        config = b""
        try:
            if not sub.certain and sub.config and sub.config.size <= _LARGEST_CONFIG:
                config = on_disk(f"{sub.folder}config.json", sub.config) or await store.read(sub.config)
        except ModelstageError as error:
            if error.reason not in (Reason.ACCESS_DENIED, Reason.LINK_BROKEN):
                raise
        if sub.certain or sub_models.is_another_model(sub, config, texts.get("config.json", b"")):
            others.add(sub.folder)

    await gather_or_cancel(judge(sub) for sub in found if sub.folder not in named)
    return layout.without(dict.fromkeys(others, sub_models.ANOTHER_MODEL))


async def _read_texts(store: Store, layout: Layout, on_disk: OnDisk) -> dict[str, bytes] | None:
    """The model's settings, and its code if they name any. None if that is too much."""
    texts: dict[str, bytes] = {}

    async def read(path: str) -> None:
        texts[path] = on_disk(path, layout.files[path]) or await store.read(layout.files[path])

    for code in (False, True):
        paths = sub_models.files_that_name_parts(layout.files, code=code)
        if sum(layout.files[path].size for path in (*texts, *paths)) > _MOST_TEXT:
            return None
        await gather_or_cancel(map(read, paths))
        if not any(b'"auto_map"' in text for text in texts.values()):
            break
    return texts
