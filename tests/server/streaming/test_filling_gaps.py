"""Small tensors share requests, even across the gaps that a rank skips."""

import pytest

from modelstage import stage
from modelstage.streaming.tuning import WINDOW
from modelstage.system.sizes import KIB, MIB
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, tensor_hashes
from testbed.evidence import sealed
from testbed.link import Link
from tests.server.streaming.load import stream_model


@pytest.mark.parametrize("publish", [dict, sealed], ids=["no list", "list"])
def test_every_other_of_2000_tensors_takes_few_requests(publish, bucket, relay, setenv, tmp_path):
    setenv(relay.env)
    files = checkpoint(shards=1, tensors_per_shard=2000, tensor_bytes=16 * KIB)
    staged = stage(bucket.upload(publish(files)), tmp_path)
    wanted = {tensor.name for tensor in staged.reads()[0].tensors[::2]}
    found = hash_tensors(stream_model(staged, wanted=wanted.__contains__))
    assert found == {name: value for name, value in tensor_hashes(files).items() if name in wanted}
    # Eight pieces, which the streamer cuts again at each 8 MiB of the file.
    assert sum(map(faults.from_streamer, relay.requests)) <= 11


@pytest.mark.parametrize("cached", [False, True])
def test_experts_of_a_megabyte_share_requests_long_after_the_window_is_full(
    cached, bucket, relay, setenv, tmp_path
):
    setenv(relay.env | {WINDOW: 64 * MIB})
    files = checkpoint(shards=1, tensors_per_shard=256, tensor_bytes=MIB)
    staged = stage(bucket.upload(sealed(files)), tmp_path / "model")
    relay.link = Link(100 * MIB)  # So that the rank takes each piece as it comes.
    cache = {"node_cache": tmp_path / "cache", "node_cache_size": 1024 * MIB} if cached else {}
    assert hash_tensors(stream_model(staged, **cache)) == tensor_hashes(files)
    assert sum(map(faults.from_streamer, relay.requests)) <= 256 // 3
