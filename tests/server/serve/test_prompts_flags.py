"""`serve` refuses what would give wrong prompts, unless its flags make up for it."""

import pytest

from testbed.checkpoints import checkpoint, write_files
from testbed.engine import engine_environment
from testbed.process import MODELSTAGE, modelstage
from tests.fetcher.model.planning import without
from tests.server.serve.launching import launched, refused


@pytest.fixture
def no_vocabulary(tmp_path):
    return write_files(without(checkpoint(), "tokenizer.json"), tmp_path / "model")


def test_a_model_without_a_vocabulary_is_refused(no_vocabulary):
    assert refused(modelstage("serve", no_vocabulary, env=engine_environment())) == (4, "file_missing")


@pytest.mark.parametrize("flag", ["--skip-tokenizer-init", "--tokenizer"])
def test_it_starts_where_that_is_not_used(flag, no_vocabulary, tmp_path):
    other = [write_files(checkpoint(), tmp_path / "whole").as_uri()] if flag == "--tokenizer" else []
    with launched([MODELSTAGE, "serve", no_vocabulary, flag, *other], engine_environment()) as (
        _,
        arguments,
        _,
    ):
        assert flag in arguments
