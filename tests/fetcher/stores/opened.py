"""A store, opened in this process."""

import asyncio

import pytest

from modelstage import ModelstageError
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.sources import parse_push_source


def use(uri, work, timeout=10):
    """Returns `await work(store, objects)`. The objects are those of the folder, by name."""
    location = parse_push_source(uri)

    async def main():
        async with open_store(location, connection_for(location, Options()), timeout, Progress()) as store:
            page = await store.list_page(location.prefix)
            return await work(store, {item.key.removeprefix(location.prefix): item for item in page.objects})

    return asyncio.run(main())


def failure(uri, work, timeout=10):
    with pytest.raises(ModelstageError) as caught:
        use(uri, work, timeout)
    return caught.value


def read(store, objects):
    return store.read(objects["a"])
