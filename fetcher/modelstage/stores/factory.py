"""The one place that knows which stores there are."""

from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.stores.folder import FolderStore
from modelstage.stores.interface import Store
from modelstage.stores.location import FILE, HUB, Connection, Location


def store_class(location: Location) -> type[Store]:
    if location.scheme == FILE:
        return FolderStore
    if location.scheme == HUB:
        from modelstage.stores.hub import HubStore

        return HubStore
    from modelstage.stores.s3.store import S3Store  # Late, because its client takes half a second to import.

    return S3Store


def connection_for(
    location: Location, options: Options, known: Connection | None = None
) -> Connection | None:
    """`known` is the main model's. Whatever else a start needs from a bucket is in the same store."""
    return known if known and not location.path else store_class(location).configured_connection(options)


def open_store(
    location: Location, connection: Connection | None, timeout: float, progress: Progress
) -> Store:
    """Use it with `async with`. Nothing is contacted yet."""
    return store_class(location)(location, connection, timeout, progress)
