"""A cache of format 1, as the first release that had one wrote it. Never write the sample again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from modelstage import StagedModel, stage
from modelstage.integrity.checks import Check
from modelstage.model.listing import StoredObject
from modelstage.options import Options
from modelstage.pieces.layout import Piece
from modelstage.pieces.outage import kept_checksum
from modelstage.staging.destination import Destination
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import stage_from_cache
from modelstage.stores.sources import parse_source
from modelstage.system.sizes import KIB, MIB
from testbed.checkpoints import small_files
from testbed.pieces import pieces_of
from tests.fetcher.caching import opened

SAMPLE = Path(__file__).with_name("cache-format-1")
DIGEST = "sha256:5fca260a8c4bfe597a637eb7911fe3ccd7a629e0acfdc63ec01991f42f68738b"


def test_the_sample_is_staged_and_read_whole(tmp_path, dest):
    root = shutil.copytree(SAMPLE, tmp_path / "cache")
    options = {"endpoint_url": "http://127.0.0.1:27899", "node_cache": root, "expect_digest": DIGEST}
    request = StageRequest.for_model(parse_source("s3://models/sample"), Options.read(options))
    dest.mkdir()
    staged = stage_from_cache(request, Destination(dest))  # No store is asked.
    assert staged == StagedModel.open(dest)
    listed = json.loads(staged.content("modelstage.digests.json"))["files"]
    with opened(root) as cache:
        for path, file in listed.items():
            weights = map(cache.read, pieces_of(staged, path)) if path in staged.main_shards else ()
            assert hashlib.sha256(b"".join([staged.content(path), *weights])).hexdigest() == file["sha256"]
    assert (len(listed), len(staged.main_shards)) == (7, 2)


def test_a_kept_checksum_of_format_1_is_read(tmp_path):
    piece = Piece(StoredObject("key", 9, "etag"), 8, 1, "abc-8-1.piece")
    with opened(tmp_path) as cache:
        (cache.path / "abc").mkdir()
        (cache.path / "abc" / ".checksum-1.crc32.cbf43926.5").touch()
        assert kept_checksum(cache, piece) == Check(0, 9, "crc32", bytes.fromhex("cbf43926"), part_size=5)


def test_shards_are_cut_as_they_were(bucket, setenv, dest):
    """The sample is too small to show it."""
    setenv(bucket.store.env)
    sizes = [*[500 * KIB] * 9, 512 * KIB, 4, 17 * MIB, 8, 8]
    tensors = {f"layer.{number:02}": np.zeros(size, np.uint8) for number, size in enumerate(sizes)}
    files = small_files() | {"model.safetensors": safetensors.numpy.save(tensors)}
    pieces = pieces_of(stage(bucket.upload(files), dest), "model.safetensors")
    assert [piece.size for piece in pieces] == [4000 * KIB, 500 * KIB, 512 * KIB, 4, 16 * MIB, MIB, 16]
