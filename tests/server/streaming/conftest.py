"""A model many times the window, for ranks in processes of their own."""

import dataclasses

import numpy
import pytest
import safetensors.numpy

from modelstage import stage
from modelstage.status.records import read_records
from modelstage.status.summary import summarise
from modelstage.system.sizes import KIB, MIB
from testbed import faults
from testbed.checkpoints import INDEX, shard_name, small_files, to_json
from testbed.ranks import MARK, Job, crcs_of, helpers_of, start_ranks
from tests.support.pod import memory_volume
from tests.support.readers import window_bytes

WINDOW = 16 * MIB
ROOM = {"MODELSTAGE_NODE_CACHE_SIZE": "1Gi"}  # The default depends on how full the disk is.


@pytest.fixture(scope="session")
def wide_files():
    """104 MiB: layers of mixed sizes, at odd offsets, with an empty tensor."""
    noise, files, weight_map = numpy.random.default_rng(0), small_files(), {}
    for number in range(4):
        sizes = [2 * MIB + 2, 4 * KIB, 0, MIB, 300 * KIB + 1] * 8
        tensors = {
            f"model.layers.{number}.t{n:02}": numpy.frombuffer(noise.bytes(size), numpy.uint8)
            for n, size in enumerate(sizes)
        }
        files[path := shard_name(number + 1, 4)] = safetensors.numpy.save(tensors)
        weight_map |= dict.fromkeys(tensors, path)
    return files | {INDEX: to_json({"weight_map": weight_map})}


class Node:
    """One staged model, and the pod's memory."""

    def __init__(self, files, bucket, relay, folder, memory):
        self.files, self.relay, self.folder, self.memory = files, relay, folder, memory
        self.staged = stage(bucket.upload(files), folder / "model")
        self.crcs = crcs_of(files)
        self.size = sum(tensor.size for read in self.staged.reads() for tensor in read.tensors)
        self.window, self.cache = memory / "head-start", folder / "cache"
        self.env = relay.env | ROOM | {MARK: folder}
        relay.requests.clear()

    def job(self, rank=0, ranks=1, *, window=WINDOW, **options):
        options = {"state_dir": self.memory, "local_rank": rank, "local_ranks": ranks, **options}
        return Job(self.staged.path, self.env | {"MODELSTAGE_HEAD_START": window}, options)

    def jobs(self, ranks, *, keeps=False, pause=0, **options):
        jobs = (self.job(rank, ranks, **options) for rank in range(ranks))
        return [dataclasses.replace(job, keeps=keeps, pause=pause) for job in jobs]

    def load(self, jobs):
        with start_ranks(jobs) as ranks:
            for rank in ranks:
                assert rank.wait()["crcs"] == self.crcs
            return [rank.result() for rank in ranks]

    def helpers(self, program=""):
        """The process IDs of its readers and their children."""
        return helpers_of(self.folder, program)

    def readers(self):
        return self.helpers("-m modelstage.streaming ")

    def window_bytes(self):
        return window_bytes(*self.readers())

    @property
    def checkpoints_read(self):
        return self.relay.bytes_sent(faults.reads(".safetensors")) / self.size

    @property
    def status(self):
        return summarise(read_records(self.memory))

    def bytes_from(self, origin):
        return sum(rank.bytes_by_origin[origin] for rank in self.status.ranks.values())


@pytest.fixture
def node_with(bucket, relay, setenv, tmp_path):
    setenv(relay.env | ROOM)
    with memory_volume() as memory:
        yield lambda files: Node(files, bucket, relay, tmp_path, memory)


@pytest.fixture
def node(node_with, wide_files):
    return node_with(wide_files)
