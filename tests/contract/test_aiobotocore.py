"""Why the S3 client overrides a private method of aiobotocore, and that the override still takes effect."""

import asyncio
import inspect

import aiobotocore.session
import pytest
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession

from modelstage import ModelstageError, stage
from testbed import faults
from testbed.relay import Relay

pytestmark = pytest.mark.contract


@pytest.fixture
def elsewhere(bucket, relay, setenv):
    """Another host, to which `relay` redirects every request."""
    setenv(relay.env)
    with Relay(bucket.store) as other:
        relay.inject(faults.answer(307, headers={"Location": f"{other.endpoint}/{bucket.name}?list-type=2"}))
        yield other


def test_it_follows_redirects_and_has_no_setting_against_that(bucket, elsewhere):
    async def list_bucket():
        async with aiobotocore.session.get_session().create_client("s3") as client:
            await asyncio.gather(client.list_objects_v2(Bucket=bucket.name), return_exceptions=True)

    asyncio.run(list_bucket())
    assert elsewhere.requests
    settings = [*inspect.signature(AioConfig).parameters, *inspect.signature(AIOHTTPSession).parameters]
    assert not [name for name in settings if "redirect" in name or "middleware" in name]


def test_our_client_follows_none(bucket, elsewhere):
    with pytest.raises(ModelstageError) as caught:
        stage(bucket.uri("model"))
    assert (caught.value.facts["http_status"], elsewhere.requests) == (307, [])
