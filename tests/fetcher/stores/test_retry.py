"""The deadline of a blocking call. The stores' own tests cover retries."""

import asyncio
import threading

import pytest

from modelstage import ModelstageError
from modelstage.stores.retry import call_with_deadline
from modelstage.stores.sources import parse_source


def test_a_call_that_hangs_is_given_up_by_name():
    released = threading.Event()
    with pytest.raises(ModelstageError, match=r"^store_stalled: Reading file:///models has hung"):
        asyncio.run(call_with_deadline(released.wait, parse_source("/models"), 0.1))
    released.set()
