"""Under any mix of faults, a load ends in bounded time, with the right tensors or a named cause."""

import random

import pytest

from modelstage import ModelstageError, stage
from modelstage.system.sizes import GIB, KIB, MIB
from modelstage.system.tasks import in_background
from testbed import faults
from testbed.checkpoints import hash_tensors, shard, shard_name, small_files, tensor_hashes
from tests.server.streaming.load import stream_model

SHARDS = 48
TIMEOUT = 4
BOUND_SECONDS = 120
QUICK_SEEDS, ALL_SEEDS = 2, 12


@pytest.fixture(scope="module")
def files():
    """Mostly small shards, and some whose tensors take more than one request."""
    return small_files() | {
        shard_name(number + 1, SHARDS): shard(
            [f"model.layers.{number}.mlp.{name}_proj.weight" for name in ("up", "down")],
            tensor_bytes=6 * MIB if number % 16 == 5 else 8 * KIB,
            seed=number,
        )
        for number in range(SHARDS)
    }


def inject_a_mix(relay, seed, share):
    """About `share` of the requests get a fault. Which ones depends on the seed, and not on their timing."""
    chance = random.Random(seed)
    kinds = [
        faults.error(503),
        faults.error(500, "InternalError"),
        faults.reset(),
        faults.reset(after=chance.randrange(16 * KIB)),
        faults.cut(after=chance.randrange(16 * KIB)),
        faults.stall(after=chance.randrange(16 * KIB)),
    ]
    weights = [chance.random() for _ in kinds]

    def fault(exchange):
        request = exchange.request
        repeats = sum((r.path, r.range) == (request.path, request.range) for r in list(relay.requests))
        own = random.Random(f"{seed} {request.path.rpartition('/')[2]} {request.range} {repeats}")
        request.faulted = own.random() < share
        if request.faulted:
            # The streamer survives most faults by itself, but not this one.
            fatal = faults.from_streamer(request) and own.random() < 0.2
            (faults.error(400, "InvalidRequest") if fatal else own.choices(kinds, weights)[0])(exchange)

    relay.inject(fault)


def load(staged, arrived, **options):
    for item in stream_model(staged, timeout=TIMEOUT, **options):
        arrived.append(item)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS)) for seed in range(ALL_SEEDS)],
)
def test_a_load_ends_with_the_right_tensors_or_a_named_failure(seed, files, bucket, relay, setenv, tmp_path):
    share = [0.05, 0.15, 0.5][seed % 3]
    setenv(relay.env | {"RUNAI_STREAMER_CHUNK_BYTESIZE": 5 * MIB})
    staged, arrived = stage(bucket.upload(files), tmp_path / "model"), []
    cache = (
        {"node_cache": tmp_path / "cache", "node_cache_size": GIB} if seed % 2 else {}
    )  # The other client.
    relay.requests.clear()
    inject_a_mix(relay, seed, share)
    failure = in_background(lambda: load(staged, arrived, **cache)).exception(BOUND_SECONDS)
    assert any(request.faulted for request in relay.requests)
    order = [tensor.name for read in staged.reads() for tensor in read.tensors]
    expected = tensor_hashes(files)
    if failure:
        assert isinstance(failure, ModelstageError), failure
        assert failure.reason.transient, failure
        assert share > 0.05, f"So few faults must be survived: {failure}"
        order = order[: len(arrived)]
    assert list(hash_tensors(arrived).items()) == [(name, expected[name]) for name in order]
