"""A rank that skips small tensors reads through the gaps, which costs less than a request for each."""

import pytest

from modelstage import stage
from modelstage.system.sizes import KIB
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, tensor_hashes
from testbed.evidence import sealed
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
