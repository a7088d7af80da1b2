"""Where caches are kept: a flat folder, in a bucket or on a volume, whose files appear whole."""

import contextlib
import secrets
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from modelstage.model.listing import StoredObject
from modelstage.staging.listing import list_tree
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.s3.discovery import first_page
from modelstage.stores.s3.store import Store
from modelstage.stores.s3.uri import is_uri, parse_source
from modelstage.system.files import add_permissions, make_folder
from modelstage.system.tasks import in_thread


class BucketShelf:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self._objects: dict[str, StoredObject] = {}

    async def sizes(self) -> dict[str, int]:
        page = await first_page(self._store, self._prefix)
        self._objects = (await list_tree(self._store, self._prefix, lambda _: "not ours", page)).objects
        return {name: stored.size for name, stored in self._objects.items()}

    async def get(self, name: str, target: Path) -> None:
        with target.open("wb") as file:
            await self._store.copy(self._objects[name], file.write)

    async def put(self, name: str, path: Path) -> None:
        await self._store.write(self._prefix + name, path)


class VolumeShelf:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def sizes(self) -> dict[str, int]:
        return await in_thread(
            lambda: {path.name: path.stat().st_size for path in self._folder.glob("[!.]*")}
        )

    async def get(self, name: str, target: Path) -> None:
        await in_thread(lambda: shutil.copyfile(self._folder / name, target))

    async def put(self, name: str, path: Path) -> None:
        await in_thread(lambda: self._put(name, path))

    def _put(self, name: str, path: Path) -> None:
        make_folder(self._folder)
        partial = self._folder / f".{secrets.token_hex(8)}.tmp"
        try:
            shutil.copyfile(path, partial)
            add_permissions(partial)
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)


Shelf = BucketShelf | VolumeShelf


@contextlib.asynccontextmanager
async def open_shelf(
    place: str, connection: Connection, timeout: float, progress: Progress
) -> AsyncIterator[Shelf]:
    if not is_uri(place):
        yield VolumeShelf(Path(place).expanduser())
        return
    source = parse_source(place).spellings()[0]
    async with Store(connection, source.bucket, timeout, progress) as store:
        yield BucketShelf(store, source.prefix)
