"""The store's client asks for no more than the process and the store can bear."""

import asyncio
import sys
import threading
import time

import pytest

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
    return StageRequest.for_model(parse_source(uri), Options.read({})).open_store(Progress())


@pytest.mark.parametrize("limit", [32, 64])
def test_a_fetch_fits_under_a_low_limit_of_open_files(bucket, relay, dest, limit):
    files = checkpoint(shards=70, tensors_per_shard=1) | {f"code{n}.py": b"pass" for n in range(40)}
    relay.link = Link(latency=0.05)
    result = run(
        ["prlimit", f"--nofile={limit}", MODELSTAGE, "fetch", bucket.upload(files), dest], env=relay.env
    )
    assert result.code == 0, result
    assert on_disk(dest) == staged_form(files)


# A process of its own, because only the first client in one reads botocore's files.
LIST_WITHOUT_DESCRIPTORS = """
import asyncio, resource, sys
from modelstage import ModelstageError
from modelstage.options import Options
from modelstage.staging.request import StageRequest
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source

async def main(uri, earlier_requests):
    async with StageRequest.for_model(parse_source(uri), Options.read({})).open_store(Progress()) as store:
        for _ in range(int(earlier_requests)):
            await store.peek("model/")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        await store.peek("model/")

try:
    asyncio.run(main(*sys.argv[1:]))
except ModelstageError as error:
    print(error.reason.name)
"""


@pytest.mark.parametrize("earlier_requests", ["0", "1"])
def test_a_request_without_a_descriptor_names_the_limit(uri, relay, earlier_requests):
    relay.inject(faults.response_headers({"Connection": "close"}))
    result = run([sys.executable, "-c", LIST_WITHOUT_DESCRIPTORS, uri, earlier_requests], env=relay.env)
    assert result.stdout.splitlines()[-1:] == ["FILE_LIMIT_TOO_LOW"], result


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
