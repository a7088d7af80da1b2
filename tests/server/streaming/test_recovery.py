"""Many shards, large tensors and slow links: a load goes on while it can, and ends soon when it cannot."""

import itertools
import random
import time

import pytest

from modelstage import ModelstageError, Reason, stage
from modelstage.status.progress import Progress
from modelstage.system.sizes import KIB, MIB
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, shard_names, tensor_hashes
from testbed.link import Link
from tests.server.streaming.load import stream_model
from tests.server.streaming.test_failure import start_load

NOT_RETRIED = faults.error(400, "InvalidRequest")  # The streamer gives up at once.


@pytest.fixture
def staged(bucket, relay, setenv, tmp_path):
    def staged(files):
        setenv(relay.env)
        model = stage(bucket.upload(files), tmp_path / "model")
        relay.requests.clear()
        return model

    return staged


def load(model, timeout, progress=None):
    return hash_tensors(stream_model(model, progress, timeout=timeout))


def streamed_at(offset):
    return lambda request: faults.from_streamer(request) and request.range[0] <= offset <= request.range[1]


def test_many_shards_resume_from_a_store_that_throttles_and_ask_little_of_it(staged, relay):
    files = checkpoint(shards=160, tensors_per_shard=1)
    model, chance = staged(files), random.Random(0)
    failure = relay.inject(NOT_RETRIED, when=faults.from_streamer, skip=80, times=1)
    relay.inject(faults.error(503), when=lambda _: chance.random() < 0.05)
    assert load(model, 10) == tensor_hashes(files)
    assert failure.hits
    answered = [r for r in relay.requests if r.status == 206 and not faults.from_streamer(r)]
    assert len(answered) < 2 * 160 + 20  # Each shard is checked before and after.


@pytest.mark.slow
def test_a_store_that_refuses_a_crowd_gets_fewer_requests_at_once(staged, relay):
    files = checkpoint(shards=40, tensors_per_shard=1)
    model = staged(files)
    relay.link = Link(latency=0.1)

    def crowded(request):
        recent = [r for r in relay.requests if faults.from_streamer(r) and request.time - r.time < 0.1]
        return faults.from_streamer(request) and len(recent) > 8

    relay.inject(NOT_RETRIED, when=crowded)
    assert load(model, 5) == tensor_hashes(files)


def test_a_tensor_that_outlasts_the_timeout_is_no_stall_and_its_failed_read_is_retried(staged, relay):
    files = checkpoint(shards=1, tensors_per_shard=1, tensor_bytes=32 * MIB)
    model, progress = staged(files), Progress()
    relay.link = Link(5e6)
    relay.inject(NOT_RETRIED, when=streamed_at(31 * MIB), times=1)
    relay.inject(faults.call(lambda: setattr(relay, "link", Link())), when=streamed_at(MIB), skip=1)
    assert load(model, 2, progress) == tensor_hashes(files)
    assert progress.snapshot().retries["stream_failed"] == 1


@pytest.mark.slow
def test_a_link_below_a_megabyte_a_second_is_no_stall(staged, relay):
    files = checkpoint(shards=1, tensors_per_shard=1, tensor_bytes=2 * MIB)
    model = staged(files)
    relay.link = Link(400e3)
    assert load(model, 2) == tensor_hashes(files)


@pytest.mark.slow
def test_a_store_that_closes_each_connection_is_no_stall(staged, relay):
    files = checkpoint(shards=1, tensors_per_shard=1, tensor_bytes=224 * MIB)
    model = staged(files)
    relay.link = Link(6e6)
    relay.inject(faults.response_headers({"Connection": "close"}))
    assert load(model, 6) == tensor_hashes(files)


@pytest.mark.slow
def test_one_slow_connection_is_no_stall(staged, relay):
    files = checkpoint(shards=1, tensors_per_shard=6, tensor_bytes=8 * MIB)
    model = staged(files)
    slow_end = faults.trickle(60e3, after=8 * MIB - 512 * KIB)
    rule = relay.inject(slow_end, when=faults.streams_over(8 * MIB - 64 * KIB), times=1)
    assert load(model, 2) == tensor_hashes(files)
    assert time.monotonic() - rule.first_hit > 3 * 2


@pytest.mark.slow
def test_a_tensor_of_which_no_attempt_gets_every_part_still_arrives(staged, relay, setenv):
    files = checkpoint(shards=1, tensors_per_shard=1, tensor_bytes=40 * MIB)
    model, count = staged(files), itertools.count(1)
    setenv({"RUNAI_STREAMER_CHUNK_BYTESIZE": 5 * MIB})
    relay.inject(NOT_RETRIED, when=lambda request: faults.from_streamer(request) and next(count) % 5 == 0)
    assert load(model, 5) == tensor_hashes(files)


def test_a_shard_that_goes_missing_ahead_of_the_stream_is_named(staged, relay, bucket):
    files = checkpoint(shards=40, tensors_per_shard=1)
    model, name = staged(files), shard_names(files)[30]
    relay.inject(
        faults.call(lambda: bucket.delete(f"model/{name}")),
        when=lambda request: faults.from_streamer(request) and name in request.path,
    )
    with pytest.raises(ModelstageError, match=name) as caught:
        load(model, 30)
    assert caught.value.reason is Reason.SOURCE_CHANGED


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(faults.stall(), id="at once"),
        pytest.param(faults.stall(512 * KIB), id="early", marks=pytest.mark.slow),
        pytest.param(faults.stall(3 * MIB), id="late", marks=pytest.mark.slow),
        pytest.param(faults.trickle(after=512 * KIB), id="trickle", marks=pytest.mark.slow),
    ],
)
def test_large_reads_that_hang_are_named_within_a_few_timeouts(fault, staged, relay):
    model = staged(checkpoint(shards=1, tensors_per_shard=1, tensor_bytes=96 * MIB))
    rule = relay.inject(fault, when=lambda r: bool(r.range) and r.range[1] - r.range[0] > MIB)
    with start_load(model.path, relay.env, timeout=2) as process:
        result = process.wait(90)
    assert (result.code, result.reason) == (5, "store_stalled"), result
    assert time.monotonic() - rule.first_hit < 10 * 2
