"""A small model behind the relay, and the fetcher pointed at it."""

import pytest

from modelstage import ModelstageError, stage
from testbed.checkpoints import checkpoint


@pytest.fixture
def files():
    return checkpoint()


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def uri(bucket, relay, files, setenv):
    """`files` in the bucket. Code in this process reaches them through the relay."""
    setenv(relay.env)
    return bucket.upload(files)


@pytest.fixture
def refused(dest):
    """Checks that staging into `dest` fails for `slug` and publishes nothing. Returns the message."""

    def refused(slug, src, **options):
        with pytest.raises(ModelstageError) as caught:
            stage(src, dest, **options)
        assert caught.value.reason.slug == slug, caught.value
        assert not (dest / "modelstage.json").exists()
        return caught.value.message

    return refused
