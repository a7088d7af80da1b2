"""Running out of descriptors is named, wherever it happens."""

import contextlib
import os
import resource

import pytest

from modelstage.errors import ModelstageError, Reason, as_failure, volume_errors
from modelstage.system.resources import file_limit, free_descriptors, raise_file_limit


@contextlib.contextmanager
def soft_limit(soft):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_write_without_a_descriptor_does_not_blame_the_volume(tmp_path):
    with pytest.raises(ModelstageError) as caught, soft_limit(3), volume_errors(tmp_path):
        (tmp_path / "file").touch()
    assert caught.value.reason is Reason.FILE_LIMIT_TOO_LOW
    assert "may have 3 files" in caught.value.problem


def test_the_limit_is_no_bug_even_when_a_library_wraps_it():
    with soft_limit(3), pytest.raises(OSError, match="Too many") as caught:
        os.pipe()
    wrapped = RuntimeError("could not connect")
    assert as_failure(wrapped).reason is Reason.INTERNAL_ERROR
    wrapped.__cause__ = caught.value
    assert as_failure(wrapped).reason is Reason.FILE_LIMIT_TOO_LOW


def test_the_soft_limit_is_raised_and_what_is_free_follows_it():
    with soft_limit(3):
        assert free_descriptors() == 0
        raise_file_limit()
        assert 0 < free_descriptors() < file_limit()
