"""A staged model behind the relay, large enough that a load takes several rounds of the window."""

import dataclasses

import pytest

from modelstage import StagedModel, stage
from modelstage.system.sizes import MIB
from testbed.checkpoints import checkpoint

TENSOR = 3 * MIB


@dataclasses.dataclass
class Model:
    files: dict[str, bytes]
    uri: str
    staged: StagedModel
    env: dict[str, str]

    @property
    def size(self):
        return sum(tensor.size for read in self.staged.reads() for tensor in read.tensors)


@pytest.fixture(scope="session")
def model_files():
    return checkpoint(shards=3, tensors_per_shard=4, tensor_bytes=TENSOR)


@pytest.fixture(scope="session")
def other_files():
    """The same names and sizes, with other weights."""
    return checkpoint(shards=3, tensors_per_shard=4, tensor_bytes=TENSOR, seed=1)


@pytest.fixture
def model(model_files, bucket, relay, setenv, tmp_path):
    # A window of two tensors, so that a fault meets a load that has delivered some and not all.
    env = relay.env | {"RUNAI_STREAMER_MEMORY_LIMIT": str(2 * TENSOR)}
    setenv(env)
    uri = bucket.upload(model_files)
    staged = stage(uri, tmp_path / "model")
    relay.requests.clear()
    return Model(model_files, uri, staged, env)
