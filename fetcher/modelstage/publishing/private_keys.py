"""Keeps a private key, such as the one that signs the model, from being published with it."""

import re
from collections.abc import Mapping

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Store
from modelstage.system.sizes import KIB
from modelstage.system.tasks import gather_or_cancel

_LARGEST_FILE = 256 * KIB
# Code that handles keys names the first line too, but closes its string before any base64.
_PEM = re.compile(rb"""-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^"']{0,200}?[A-Za-z0-9+/]{40}""")


async def refuse_private_keys(store: Store, files: Mapping[str, StoredObject]) -> None:
    async def check(path: str, stored: StoredObject) -> None:
        if _PEM.search((await store.read(stored)).replace(b"\0", b"")):  # PowerShell saves UTF-16.
            raise ModelstageError(
                Reason.BAD_SOURCE,
                f"{store.uri(stored.key)} holds a private key, which every reader of the model would get.",
                "Move it out of the model's folder, or --exclude it.",
                uri=store.uri(stored.key),
                path=path,
            )

    await gather_or_cancel(
        check(path, stored)
        for path, stored in files.items()
        if stored.size <= _LARGEST_FILE and not path.endswith(".safetensors")
    )
