"""The store's client asks for no more than the process and the store can bear."""

import asyncio
import resource
import threading
import time

import pytest

from modelstage import ModelstageError, Reason
from modelstage.options import Options
from modelstage.staging.request import StageRequest
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source
from modelstage.system.tasks import gather_or_cancel
from testbed import faults
from testbed.checkpoints import checkpoint
from testbed.link import Link
from testbed.process import MODELSTAGE, run
from tests.fetcher.outcomes import on_disk, staged_form


def open_store(uri):
    return StageRequest.for_source(parse_source(uri), Options.read({})).open_store(Progress())


@pytest.mark.parametrize("limit", [32, 64])
def test_a_fetch_fits_under_a_low_limit_of_open_files(bucket, relay, dest, limit):
    files = checkpoint(shards=70, tensors_per_shard=1) | {f"code{n}.py": b"pass" for n in range(40)}
    relay.link = Link(latency=0.05)
    result = run(
        ["prlimit", f"--nofile={limit}", MODELSTAGE, "fetch", bucket.upload(files), dest], env=relay.env
    )
    assert result.code == 0, result
    assert on_disk(dest) == staged_form(files)


@pytest.mark.parametrize("connected", [False, True])
def test_a_request_without_a_descriptor_names_the_limit(uri, relay, connected):
    async def list_without_descriptors():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        async with open_store(uri) as store:
            if connected:
                relay.inject(faults.response_headers({"Connection": "close"}))
                await store.peek("model/")
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                await store.peek("model/")
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    with pytest.raises(ModelstageError) as caught:
        asyncio.run(list_without_descriptors())
    assert caught.value.reason is Reason.FILE_LIMIT_TOO_LOW


def test_a_store_that_throttles_is_asked_for_less_at_once_and_later_for_more(uri, relay):
    waiting, crowds = set(), []

    def count():
        waiting.add(threading.get_ident())
        crowds.append(len(waiting))
        time.sleep(0.2)
        waiting.remove(threading.get_ident())

    async def probe_in_waves():
        async with open_store(uri) as store:
            stored = (await store.list_page("model/")).objects[0]
            relay.inject(faults.error(503, "SlowDown"), times=4)
            await store.probe(stored)
            relay.inject(faults.call(count))
            await gather_or_cancel(store.probe(stored) for _ in range(100))

    asyncio.run(probe_in_waves())
    assert max(crowds[:8]) <= 6 < max(crowds)
