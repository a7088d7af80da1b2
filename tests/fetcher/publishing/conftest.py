"""The installed `push`, pointed at a folder called `model` in a bucket behind the relay."""

import tempfile
from pathlib import Path

import pytest

from testbed.checkpoints import write_files
from testbed.process import modelstage


@pytest.fixture(params=["minio", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def store(request):
    """MinIO keeps and checks a CRC. SeaweedFS takes the header and does neither."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder(tmp_path):
    """folder(files) writes them to a new directory."""
    return lambda files: write_files(files, Path(tempfile.mkdtemp(dir=tmp_path)))


@pytest.fixture
def push(bucket, relay, folder):
    """push(source, *flags). The source may be {path: bytes}. The relay's log holds only the latest push."""

    def push(source, *flags, env=None):
        relay.requests.clear()
        source = folder(source) if isinstance(source, dict) else source
        return modelstage("push", source, bucket.uri("model"), *flags, env=relay.env | (env or {}))

    return push
