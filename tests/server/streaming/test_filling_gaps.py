"""A CRC covers a whole shard, so a rank that skips a little of one reads that little to keep it verified."""

import pytest

from modelstage import stage
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.staged import ShardRead
from modelstage.status.progress import Progress
from modelstage.status.summary import summarise
from modelstage.system.sizes import KIB
from modelstage_vllm.streaming.settings import StreamSettings
from modelstage_vllm.streaming.stream import stream_tensors
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, tensor_hashes
from testbed.evidence import upload_with_crc

TENSOR, EACH = 64 * KIB, 40


@pytest.mark.parametrize(
    ("skipped", "read", "unverified"),
    [((1, 1), 80, 0), ((2, 1), 78, 38), ((1, 2), 78, 38), ((3, 3), 74, 74)],
)
def test_a_rank_reads_up_to_a_32nd_more_to_complete_shards(
    skipped, read, unverified, minio, bucket, relay, setenv, tmp_path
):
    setenv(relay.env)
    files = checkpoint(shards=2, tensors_per_shard=EACH, tensor_bytes=TENSOR)
    staged, progress = stage(upload_with_crc(bucket, files, "crc32c"), tmp_path), Progress()
    reads = [
        ShardRead(whole.shard, whole.tensors[n:]) for whole, n in zip(staged.reads(), skipped, strict=True)
    ]
    tensors = hash_tensors(
        stream_tensors(staged.manifest, reads, StreamSettings(), progress, prove(staged, Policy()))
    )
    assert tensors == {t.name: tensor_hashes(files)[t.name] for each in reads for t in each.tensors}
    assert relay.bytes_sent(faults.from_streamer) == read * TENSOR
    (found,) = summarise(progress.all_records()).integrity
    assert found.unverified_bytes == unverified * TENSOR
