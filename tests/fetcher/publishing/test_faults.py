"""A push that is killed, whose bytes are damaged on the way, or whose store lacks something."""

import asyncio
import contextlib
import random
import signal
import threading
import time

import pytest

from modelstage import ModelstageError, stage
from modelstage.system.tasks import BackgroundLoop
from testbed import faults
from testbed.process import free_port, modelstage, start_modelstage
from testbed.relay import Relay
from testbed.tls import Authority
from tests.fetcher.publishing.models import (
    FIRST,
    LARGE,
    LIST,
    assert_published,
    digest_for,
    flipped,
    in_bucket,
    is_completion,
    is_part,
    is_write,
    large_model,
    printed_digest,
    small_model,
    unfinished_uploads,
    written,
)

slow = pytest.mark.slow
WRITES = len(large_model()) + 5  # The list, and four more for the one object in parts.


def flip_request(exchange):
    exchange.request.body = flipped(exchange.request.body)


@pytest.fixture
def stopped_push(bucket, relay, folder):
    """Sends a push this signal while the chosen request is on its way, which is then lost."""

    def stopped_push(number, **which):
        reached, stopped = threading.Event(), threading.Event()
        hold = relay.inject(faults.call(lambda: (reached.set(), stopped.wait(30))), **which)
        lose = relay.inject(faults.reset(), when=lambda request: request.faulted)
        with start_modelstage("push", folder(large_model()), bucket.uri("model"), env=relay.env) as pushing:
            assert reached.wait(30), pushing.result()
            result = pushing.stop(number)
        stopped.set()
        time.sleep(0.3)  # For the store to finish what it had been sent.
        relay.heal(hold), relay.heal(lose)
        return result

    return stopped_push


@pytest.mark.parametrize(
    "point",
    [
        {"when": is_completion},
        *(pytest.param({"when": is_write, "skip": WRITES - n}, marks=slow) for n in (1, 2)),
        *(
            pytest.param({"when": is_write, "skip": n}, marks=slow)
            for n in random.Random(0).sample(range(WRITES - 2), 3)
        ),
    ],
    ids=lambda point: str(point.get("skip", "completion")),
)
def test_a_killed_push_leaves_no_model_and_a_rerun_sends_only_the_rest(
    point, store, bucket, relay, push, stopped_push, setenv, dest
):
    assert stopped_push(signal.SIGKILL, **point).code == -signal.SIGKILL
    setenv(store.env)
    with pytest.raises(ModelstageError, match=r"^(model_not_found|file_missing)"):
        stage(bucket.uri("model"), dest)
    there = in_bucket(bucket).keys()
    assert unfinished_uploads(bucket) or point["when"] is not is_completion

    assert printed_digest(push(large_model())) == digest_for(large_model())
    assert set(written(relay)) == {LIST, *large_model()} - there
    assert_published(bucket, large_model())
    assert unfinished_uploads(bucket) == []


def test_sigterm_aborts_the_uploads(bucket, stopped_push):
    assert stopped_push(signal.SIGTERM, when=is_part).code == 128 + signal.SIGTERM
    assert unfinished_uploads(bucket) == []


@slow
def test_a_failure_aborts_the_uploads(store, bucket, relay, push):
    relay.inject(faults.error(403, "AccessDenied"), when=is_completion)
    assert push(large_model()).reason == "access_denied"
    assert unfinished_uploads(bucket) == []


def test_bytes_that_are_damaged_on_the_way_are_sent_again(store, bucket, relay, push):
    rules = [
        relay.inject(flip_request, when=lambda r, path=path: r.method == "PUT" and path in r.path, times=1)
        for path in (FIRST, LARGE, LIST)
    ]
    assert push(large_model()).code == 0
    assert [rule.hits for rule in rules] == [1, 1, 1]
    assert_published(bucket, large_model())


@slow
def test_a_path_that_always_damages_ends_the_push_in_time(bucket, relay, push):
    relay.inject(flip_request, when=is_part)
    result = push(large_model(), "--timeout", "2")
    assert (result.code, result.reason) == (5, "store_unavailable")
    assert "did not arrive as sent" in result.named("failed")[0]["message"]
    assert LARGE not in in_bucket(bucket)


@slow
def test_resets_throttling_silence_and_a_lost_completion_are_survived(store, bucket, relay, push):
    failed_late = faults.response_body(lambda _: b"<Error><Code>InternalError</Code></Error>")
    rules = [
        relay.inject(faults.reset(), when=is_part, times=1),
        relay.inject(faults.error(503), when=is_write, skip=1, times=3),
        relay.inject(
            faults.error(409, "ConditionalRequestConflict"), when=lambda r: FIRST in r.path, times=1
        ),
        relay.inject(faults.call(lambda: time.sleep(4)), when=lambda r: LIST in r.path, times=1),
        relay.inject(failed_late, when=is_completion, times=1),
    ]
    result = push(large_model(), "--timeout", "12")
    assert (result.code, [rule.hits for rule in rules]) == (0, [1, 3, 1, 1, 1]), result
    assert "store_stalled" in [event["reason"] for event in result.named("retrying")]
    assert sum(map(is_completion, relay.requests)) == 2
    assert_published(bucket, large_model())


@slow
@pytest.mark.parametrize(
    ("headers", "features"),
    [
        (("x-amz-checksum-",), ["checksum"]),
        (("x-amz-checksum-type",), ["checksum"]),
        (("if-none-match",), ["condition"]),
        (("x-amz-checksum-", "if-none-match"), ["checksum", "condition"]),
    ],
)
def test_a_store_that_refuses_a_header_is_still_protected_in_transit(
    headers, features, minio, bucket, relay, push
):
    def has_header(request):
        return is_write(request) and any(name.lower().startswith(headers) for name in request.headers)

    relay.inject(faults.error(501, "NotImplemented"), when=has_header)
    damage = relay.inject(flip_request, when=is_part, times=1)
    result = push(large_model())
    assert (result.code, damage.hits) == (0, 1), result
    assert sorted(event["feature"] for event in result.named("write_feature_refused")) == features
    assert_published(bucket, large_model())


@slow
def test_one_stray_refusal_does_not_turn_off_what_the_store_has_taken(minio, relay, push):
    relay.inject(
        faults.error(400, "InvalidRequest", "No."), when=lambda r: is_write(r) and FIRST in r.path, times=1
    )
    result = push(small_model())
    assert (result.reason, result.named("write_feature_refused")) == ("store_refused", [])
    assert all("If-None-Match" in request.headers for request in filter(is_write, relay.requests))


@slow
def test_a_refusal_that_no_header_explains_is_reported(relay, push):
    relay.inject(faults.error(400, "InvalidRequest", "No."), when=is_write)
    result = push(small_model())
    assert (result.code, result.reason, result.named("write_feature_refused")) == (3, "store_refused", [])


@slow
def test_moto_whose_checksums_are_wrong_takes_a_push_and_its_rerun(moto, bucket, relay, push):
    assert printed_digest(push(large_model())) == printed_digest(push(large_model()))
    assert written(relay) == []
    assert_published(bucket, large_model())


@slow
def test_a_part_may_take_longer_than_the_timeout_while_it_moves(bucket, folder):
    port, store_port = free_port(), int(bucket.store.endpoint.rpartition(":")[2])

    async def carry(reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await asyncio.sleep(len(data) / 1.5e6)

    async def connect(reader, writer):
        from_store, to_store = await asyncio.open_connection("127.0.0.1", store_port)
        await asyncio.gather(carry(reader, to_store), carry(from_store, writer))

    with contextlib.closing(BackgroundLoop()) as loop:
        listener = loop.submit(asyncio.start_server(connect, "127.0.0.1", port)).result()
        flags = ["--endpoint-url", f"http://127.0.0.1:{port}", "--timeout", "8"]
        command = ["push", folder(large_model()), bucket.uri("model"), *flags]
        result = modelstage(*command, env=bucket.store.env, timeout=120)
        listener.get_loop().call_soon_threadsafe(listener.close)
    assert result.code == 0, result
    assert len(result.named("retrying")) <= 1  # The short last part may vanish into the buffers at once.
    assert_published(bucket, large_model())


@slow
def test_parts_go_over_tls(bucket, folder, tmp_path):
    with Relay(bucket.store, tls=Authority(tmp_path).issue()) as relay:
        assert modelstage("push", folder(large_model()), bucket.uri("model"), env=relay.env).code == 0
    assert_published(bucket, large_model())
